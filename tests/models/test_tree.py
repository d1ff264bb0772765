"""The prefix tree against the plain padded path."""

import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig, AutoModelForCausalLM

from helpers import PROMPT, gradient_of, make_policy, make_tokenizer
from trimtab.episodes import Row
from trimtab.inference.base import SamplingRequest
from trimtab.inference.local import local_sampler
from trimtab.models.kernels import chunked_logprobs, cpu_linear
from trimtab.models.kernels.tree_attention import run_tree
from trimtab.models.logprobs import LogprobModel
from trimtab.models.policy import Policy
from trimtab.models.prefix_tree import PrefixTree, pack_by_prefix
from trimtab.models.settings import ComputeSettings

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple), min_size=1)
SHAPE = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}


def branching_rows(seed, count=23):
    """Rows that share prefixes of every length, some equal and some with holes in their masks."""
    rng = random.Random(seed)
    rows = [Row.of_turn(tuple(range(70)), (5, 6))]
    while len(rows) < count:
        stem = rng.choice(rows).ids
        ids = stem[: rng.randint(1, len(stem))] + tuple(rng.choices(range(9), k=rng.randint(1, 30)))
        mask = (False, *(rng.random() < 0.4 for _ in ids[2:]), True)
        rows.append(Row(ids, mask))
    return [*rows, rows[-1]]


def scores_and_gradient(logprob_model, rows):
    scores = logprob_model(rows, 0.7)
    weights = torch.linspace(-1, 1, len(rows))[:, None]
    ((scores.logp + 0.3 * scores.entropy) * weights).mean().backward()
    return scores, gradient_of(logprob_model.model)


def assert_tree_matches_plain(policy, rows, tolerance=1e-5):
    assert policy.logprob_model.use_tree
    tree = scores_and_gradient(policy.logprob_model, rows)
    policy.model.set_attn_implementation("eager")
    plain = scores_and_gradient(LogprobModel(policy.model, False, 1), rows)
    assert plain[1].norm() > 0
    torch.testing.assert_close(tree, plain, atol=tolerance, rtol=1e-4)


def policy_of(kind, **changes):
    torch.manual_seed(0)
    shape = (
        {"vocab_size": 300, "n_embd": 32, "n_layer": 2, "n_head": 2} if kind == "gpt2" else SHAPE
    )
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape, **changes))
    return Policy.of(model, make_tokenizer(), PROMPT, ComputeSettings(device="cpu"))


@given(sequences)
def test_each_distinct_prefix_is_one_node(given_sequences):
    tree = PrefixTree()
    paths = [tree.add(ids) for ids in given_sequences]
    pairs = {
        (ids[: at + 1], node)
        for ids, path in zip(given_sequences, paths, strict=True)
        for at, node in enumerate(path)
    }
    assert len(pairs) == len(dict(pairs)) == len(tree)
    new = [node for branch in tree.take_new() for node in branch.path[branch.start :]]
    assert new == list(range(len(tree)))


@given(sequences, st.integers(1, 20))
def test_packing_takes_each_sequence_once_within_the_budget(given_sequences, budget):
    batches = list(pack_by_prefix(given_sequences, budget))
    assert sorted(at for batch in batches for at in batch) == list(range(len(given_sequences)))
    for batch in batches:
        tree = PrefixTree()
        for at in batch:
            tree.add(given_sequences[at])
        assert len(tree) <= max(budget, max(map(len, given_sequences)) + budget // 4)


def test_rows_that_are_longer_than_the_budget_still_share_their_prefix():
    chat, prompt = tuple(range(3000)), tuple(range(1, 3001))
    turns = [chat[:end] for end in range(100, 3001, 100)]
    replies = [(*prompt, *[reply] * 16) for reply in range(8)]
    assert [len(batch) for batch in pack_by_prefix(turns + replies, 2048)] == [30, 8]


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3", "gpt2"])
@pytest.mark.parametrize("seed", range(2))
def test_log_probs_entropies_and_gradients_match_the_plain_path(kind, seed, monkeypatch):
    monkeypatch.setattr(chunked_logprobs, "_MIN_SLICE_WIDTH", 64)
    monkeypatch.setitem(chunked_logprobs.LOGITS_PER_SLICE, "cpu", 1)
    assert_tree_matches_plain(policy_of(kind), branching_rows(seed))


class DenseAttention:
    """A second `TreeAttention`, with one mask over the whole tree."""

    def __init__(self, branches, dtype, device):
        paths = [b.path[: end + 1] for b in branches for end in range(b.start, len(b.path))]
        self.mask = torch.zeros(1, 1, len(paths), paths[-1][-1] + 1, dtype=torch.bool)
        for row, path in enumerate(paths):
            self.mask[0, 0, row, path] = True

    def attend(self, query, key, value, options):
        mask = self.mask
        key, value = key[: mask.shape[-1]], value[: mask.shape[-1]]
        by_head = (each.transpose(0, 1)[None] for each in (query, key, value))
        output = scaled_dot_product_attention(
            *by_head, mask, scale=options["scaling"], enable_gqa=True
        )
        return output[0].transpose(0, 1)


class Store(dict):
    def extend(self, name, values):
        self[name] = torch.cat([self.get(name, values[:0]), values])
        return self[name]


@pytest.mark.parametrize("passes", [1, 3])
def test_another_attention_plugs_in_and_matches_the_reference(passes):
    model, tree = policy_of("qwen3").model, PrefixTree()
    for row in branching_rows(0):
        tree.add(row.ids)
    branches = tree.take_new()
    size = -(-len(branches) // passes)

    def hidden_and_gradient(**options):
        store = Store() if passes > 1 else None
        parts = (branches[start : start + size] for start in range(0, len(branches), size))
        hidden = torch.cat([run_tree(model, part, store, **options) for part in parts])
        model.lm_head(hidden).sin().mean().backward()
        return hidden, gradient_of(model)

    torch.testing.assert_close(
        hidden_and_gradient(planner=DenseAttention), hidden_and_gradient(), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("is_frozen", [False, True])
@pytest.mark.parametrize("scale", [1, 300])
def test_the_sliced_head_is_a_softmax_with_a_bias_and_with_extreme_logits(scale, is_frozen):
    torch.manual_seed(0)
    layer = torch.nn.Linear(8, 1500).requires_grad_(not is_frozen)
    states = (scale * torch.randn(3000, 8)).requires_grad_()
    which, targets = torch.randint(3000, [4000]), torch.randint(1500, [4000])
    inputs = [states] if is_frozen else [states, *layer.parameters()]

    def with_gradients(logp, entropy):
        return logp, entropy, *torch.autograd.grad((logp - 2 * entropy).mean(), inputs)

    logprobs = (layer(states) / 0.7).double().log_softmax(1)[which]
    plain = logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)
    head, indices = chunked_logprobs.OutputHead(layer), (which.numpy(), targets.numpy())
    sliced = with_gradients(*chunked_logprobs.chunked_logprobs(head, states, *indices, 0.7))
    torch.testing.assert_close(
        sliced, with_gradients(*plain), atol=1e-5 * scale, rtol=1e-4, check_dtype=False
    )


@pytest.mark.parametrize("is_frozen", [False, True])
def test_products_through_onednn_are_those_of_a_stock_layer(is_frozen, monkeypatch):
    if not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        pytest.skip("this PyTorch has no oneDNN")
    monkeypatch.setattr(cpu_linear, "_prefers_onednn", lambda: True)
    layer, rows = torch.nn.Linear(300, 250), torch.randn(2, 120, 300, requires_grad=True)
    layer.weight.requires_grad_(not is_frozen)
    inputs = [each for each in (rows, *layer.parameters()) if each.requires_grad]

    def results():
        with torch.inference_mode():
            inferred = layer(rows[:, ::2])
        return inferred, torch.autograd.grad(layer(rows).sin().sum(), inputs)

    stock = results()
    cpu_linear.use_cpu_linear(layer)
    assert type(layer) is not torch.nn.Linear
    torch.testing.assert_close(results(), stock, atol=1e-4, rtol=1e-4)


def test_smollm2_matches_the_plain_path():
    policy = Policy.load(
        "HuggingFaceTB/SmolLM2-135M-Instruct", PROMPT, ComputeSettings(device="cpu")
    )
    rows = [
        Row.of_turn(policy.chat_tokenizer.encode(f"Cross the lake. The goal is {goal}."), reply)
        for goal in ("up", "down and left")
        for reply in map(policy.chat_tokenizer.encode_reply, (" Go up.", " Go left now."))
    ]
    assert_tree_matches_plain(policy, rows, tolerance=2e-4)


@pytest.mark.parametrize("budget", [1, 97, 10_000])
def test_scores_keep_their_rows_order_whatever_the_budget(budget):
    policy, rows = make_policy(tokens_per_pass=budget), branching_rows(0)
    with torch.no_grad():
        torch.testing.assert_close(
            policy.logprob_model.compute_logprobs(rows), LogprobModel(policy.model, False, 1)(rows)
        )


def test_shared_tokens_go_through_the_model_once():
    policy, seen = make_policy(), []
    policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].numel())
    )
    policy.logprob_model.compute_logprobs(
        [Row.of_turn(tuple(range(64)), (at, 1, 2)) for at in range(8)]
    )
    assert seen == [64 + 8 * 2]


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("mistral", {"sliding_window": 16}),
        (
            "gemma2",
            {"sliding_window": 16, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
        ),
        ("granite", {"logits_scaling": 4.0}),
        ("cohere", {"logit_scale": 0.5}),
    ],
)
def test_windows_soft_caps_and_scaled_logits_take_the_tree(kind, changes):
    assert_tree_matches_plain(policy_of(kind, **changes), branching_rows(0), tolerance=1e-4)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("phimoe", {"sliding_window": 16, "num_local_experts": 2}),  # Only its mask has the window.
        ("llama4_text", {"attention_chunk_size": 16, "intermediate_size_mlp": 32}),
    ],
)
def test_a_model_that_cannot_take_a_tree_takes_the_plain_path(kind, changes):
    policy = policy_of(kind, **changes)
    assert not policy.logprob_model.use_tree
    prompt = tuple(range(3, 40))
    (sample,) = local_sampler(policy).sample([SamplingRequest(prompt, 0)], 1.0, 5)
    scored = policy.logprob_model.compute_logprobs([Row.of_turn(prompt, sample.ids)]).logp[0]
    assert scored.tolist() == pytest.approx(sample.logprobs, abs=1e-4)


@pytest.mark.parametrize("prefix_tree", [False, True])
def test_an_output_layer_that_cannot_run_in_slices_is_reported(prefix_tree):
    model, said = make_policy(prefix_tree=False).model, []
    model.lm_head.register_forward_hook(lambda layer, inputs, logits: 5 * logits)
    callback = SimpleNamespace(on_message=said.append)
    compute = ComputeSettings(device="cpu", prefix_tree=prefix_tree)
    policy = Policy.of(model, make_tokenizer(), PROMPT, compute, callback)
    assert not policy.logprob_model.use_chunked_head
    assert len(said) == 1
    assert "when its output layer runs separately" in said[0]
