"""Every family of models: tree against padded, sampler against trainer, export against trainer.

The table in docs/models.md is what these tests find.
"""

import random
from functools import cache

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from families import FAMILIES, ORIGINAL_CONTEXT, WINDOW
from helpers import PROMPT, ROOT, make_tokenizer
from trimtab.episodes import Row
from trimtab.inference.base import SamplingRequest
from trimtab.inference.hf import HFSampler
from trimtab.inference.local import CopySampler, local_sampler
from trimtab.models.kernels.activation_checkpointing import enable_activation_checkpointing
from trimtab.models.lora import AdaptersDisabled, adapted_layers, add_adapters
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings, LoraSettings
from trimtab.models.weights import export

TEMPERATURE = 0.7
STEM = tuple(random.Random(0).choices(range(3, 256), k=2 * WINDOW))
PROMPTS = [STEM, (*STEM, 7, 8, 9), (*STEM[:17], 5), (*STEM, 7, 8, 9), STEM[3:8]]
ROWS = [Row.of_turn(each, tuple(range(10 + at, 30 - 3 * at))) for at, each in enumerate(PROMPTS)]
assert WINDOW < max(len(row.ids) for row in ROWS) <= ORIGINAL_CONTEXT
tokenizer = cache(make_tokenizer)

every_family = pytest.mark.parametrize("family", FAMILIES)
with_and_without_lora = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])


def policy_of(family, lora=False, **compute):
    """With `lora`, every linear layer and all experts get an adapter that is not zero."""
    model = FAMILIES[family]()
    policy = Policy.of(model, tokenizer(), PROMPT, ComputeSettings(device="cpu", **compute))
    if lora:
        add_adapters(model, LoraSettings(rank=2, alpha=4, targets=all_targets(family)), 0)
        generator = torch.Generator().manual_seed(0)
        for name, parameter in model.named_parameters():
            if ".lora_B." in name:
                parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return policy


@cache
def default_targets(family):
    """Returns the last part of the name of each layer that LoRA adapts by default."""
    add_adapters(model := FAMILIES[family](), LoraSettings(rank=2), 0)
    return {name.replace(".base_layer", "").rpartition(".")[2] for name in adapted_layers(model)}


@cache
def has_experts(family):
    return any(".experts." in name for name in FAMILIES[family]().state_dict())


def all_targets(family):
    return (*sorted(default_targets(family) | {"experts"}),) if has_experts(family) else None


def logp(model, rows=ROWS):
    scores = model.compute_logprobs(rows, TEMPERATURE)
    return scores.logp[scores.mask]


def plain_logp(model):
    """Runs each row alone, through nothing but the model's own forward pass."""
    parts = []
    for row in ROWS:
        ids, count = torch.tensor(row.ids), len(row.trained_positions)
        with torch.no_grad():
            logits = model(ids[None, :-1]).logits[0, -count:].float() / TEMPERATURE
        parts.append(logits.log_softmax(-1)[range(count), ids[-count:]])
    return torch.cat(parts)


def scores_and_gradients(policy):
    scores = policy.logprob_model(ROWS, TEMPERATURE)
    weights = torch.linspace(-1, 1, len(ROWS))[:, None] + 0.1
    ((scores.logp + 0.3 * scores.entropy) * weights).mean().backward()
    trained = policy.model.named_parameters()
    return scores, {name: each.grad for name, each in trained if each.grad is not None}


@with_and_without_lora
@every_family
def test_the_tree_and_recomputed_activations_match_the_padded_path(family, lora):
    padded = policy_of(family, lora, prefix_tree=False)
    expected = scores, gradients = scores_and_gradients(padded)
    padded.model.set_attn_implementation("eager")
    torch.testing.assert_close(
        scores.logp[scores.mask], plain_logp(padded.model), atol=1e-4, rtol=0
    )
    assert sum(each.norm() > 0 for each in gradients.values()) > 0.9 * len(gradients) > 0
    for recomputes in (False, True):
        policy = policy_of(family, lora)
        if recomputes:
            enable_activation_checkpointing(policy.model)
        torch.testing.assert_close(scores_and_gradients(policy), expected, atol=5e-5, rtol=1e-3)


@with_and_without_lora
@every_family
def test_the_samplers_log_probs_are_the_trainers(family, lora):
    policy = policy_of(family, lora)
    samplers = [local_sampler(policy)]
    if lora:
        samplers.append(CopySampler(policy, policy_of(family)))
    else:
        samplers.append(local_sampler(policy_of(family, prefix_tree=False)))
    for sampler in samplers:
        sampler.update_weights(0)
        prompts = PROMPTS
        for _ in range(2):  # The second turn continues the first one.
            asked = [SamplingRequest(prompt, seed) for seed, prompt in enumerate(prompts)]
            replies = sampler.sample(asked, TEMPERATURE, 5)
            rows = [Row.of_turn(p, each.ids) for p, each in zip(prompts, replies, strict=True)]
            reported = [value for each in replies for value in each.logprobs]
            assert logp(policy.logprob_model, rows).tolist() == pytest.approx(reported, abs=2e-4)
            prompts = [(*row.ids, 4, 5) for row in rows]


@with_and_without_lora
@every_family
def test_the_export_is_the_trained_model(family, lora, tmp_path):
    policy = policy_of(family, lora)
    expected = logp(policy.logprob_model)
    if lora:
        start = logp(AdaptersDisabled(policy.logprob_model))
        torch.testing.assert_close(start, logp(policy_of(family).logprob_model))
        assert (expected - start).abs().mean() > 0.05
    export(policy, tmp_path / "model")
    auto = AutoModelForImageTextToText if "multimodal" in family else AutoModelForCausalLM
    stock = auto.from_pretrained(tmp_path / "model", attn_implementation="eager")
    torch.testing.assert_close(plain_logp(stock), expected, atol=2e-4, rtol=0)
    loaded = Policy.load(tmp_path / "model", PROMPT, policy.compute)
    torch.testing.assert_close(logp(loaded.logprob_model), expected, atol=2e-4, rtol=0)


@every_family
def test_an_export_that_was_merged_in_bf16_passes_its_check(family, tmp_path):
    policy = policy_of(family, lora=True, precision="bf16")
    export(policy, tmp_path / "model")
    loaded = Policy.load(tmp_path / "model", PROMPT, policy.compute)
    assert (logp(loaded.logprob_model) - logp(policy.logprob_model)).abs().mean() < 0.1


def table_row(family):
    policy = policy_of(family)
    sampler, seen = local_sampler(policy), []
    policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].numel())
    )
    sampler.sample([SamplingRequest(STEM, seed) for seed in range(8)], 1.0, 1)
    shared = "cached states" if isinstance(sampler, HFSampler) else "every prefix"
    experts = "by default" if "experts" in default_targets(family) else "if named"
    cells = [
        family,
        f"`{policy.model.config.model_type}`",
        "prefix tree" if policy.logprob_model.use_tree else "padded",
        shared if sum(seen) < 8 * len(STEM) else "nothing",
        experts if has_experts(family) else "no experts",
    ]
    return f"| {' | '.join(cells)} |"


def test_the_table_in_the_docs_is_what_was_found():
    header = ["| family | `model_type` | training | sampling shares | LoRA on experts |"]
    table = "\n".join([*header, "|---|---|---|---|---|", *map(table_row, FAMILIES)])
    page = (ROOT / "docs/models.md").read_text()
    assert f"\n\n{table}\n\n" in page, f"docs/models.md needs this table:\n{table}"
