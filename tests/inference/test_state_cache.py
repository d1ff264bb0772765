"""Sampling from cached recurrent states, against `generate`."""

import random

import pytest

from families import FAMILIES, language_model
from helpers import PROMPT, make_tokenizer
from trimtab.inference.base import SamplingRequest
from trimtab.inference.local import local_sampler
from trimtab.inference.state_cache import MODEL_TYPES, StateCache
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings

INSTRUCTIONS = tuple(range(100, 140))


def policy_of(model_type="qwen3_5_text", **compute):
    like = FAMILIES["Qwen3.5"]().config.to_dict()
    shape = {key: like[key] for key in like if key.startswith(("linear_", "layer_types"))}
    if model_type != "qwen3_5_text":
        shape |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    if model_type != "qwen3_next":
        shape["rope_parameters"] = like["rope_parameters"]
    model = language_model(model_type, **shape)
    return Policy.of(model, make_tokenizer(), PROMPT, ComputeSettings(device="cpu", **compute))


def count_tokens(policy):
    seen = []
    policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].numel())
    )
    return seen


def ask(prompts):
    return [SamplingRequest(prompt, seed) for seed, prompt in enumerate(prompts)]


def assert_same(samples, expected):
    assert [(s.ids, s.stop_reason) for s in samples] == [(s.ids, s.stop_reason) for s in expected]
    for sample, other in zip(samples, expected, strict=True):
        assert sample.logprobs == pytest.approx(other.logprobs, abs=2e-4)


@pytest.mark.parametrize("cache_tokens", [1, 1000, 100_000])
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_replies_are_those_of_generate_over_several_turns(model_type, cache_tokens):
    shared = local_sampler(policy_of(model_type, cache_tokens=cache_tokens))
    plain, rng = local_sampler(policy_of(model_type, prefix_tree=False)), random.Random(0)
    prompts = [(9,), (9, 8), INSTRUCTIONS[:20], INSTRUCTIONS, INSTRUCTIONS]
    prompts += [(*INSTRUCTIONS, *rng.choices(range(3), k=rng.randint(1, 40))) for _ in range(4)]
    for _ in range(3):
        asked = [
            SamplingRequest(prompt, seed, is_complete=lambda ids: ids[-1] % 3 == 0)
            for seed, prompt in enumerate(prompts)
        ]
        assert_same(samples := shared.sample(asked, 0.8, 5), plain.sample(asked, 0.8, 5))
        assert len({len(each.ids) for each in samples}) > 1
        prompts = [(*prompt, *each.ids) for prompt, each in zip(prompts, samples, strict=True)]


def test_instructions_groups_and_earlier_turns_are_computed_once_until_the_weights_change():
    sampler = local_sampler(policy := policy_of())
    seen = count_tokens(policy)

    def cost(prompts):
        seen.clear()
        sampler.sample(ask(prompts), 1.0, 1)
        return sum(seen)

    first = [(*INSTRUCTIONS, *[task] * (10 + task)) for task in range(3) for _ in range(4)]
    cost([(9,)])  # The first call also measures the size of a state.
    assert cost(first) == len(INSTRUCTIONS) + 10 + 11 + 12
    assert cost(first) == 0
    assert cost([(*prompt, at, 1, 2) for at, prompt in enumerate(first)]) == 3 * len(first)
    assert cost([(*INSTRUCTIONS, 77)]) == 1
    policy.model.lm_head.weight.data.neg_()
    sampler.update_weights(1)
    assert_same(
        sampler.sample(ask(first), 1.0, 3), local_sampler(policy).sample(ask(first), 1.0, 3)
    )


def test_a_template_that_ends_each_prompt_in_tokens_that_it_later_drops_costs_one_more_turn():
    sampler = local_sampler(policy := policy_of())
    seen, history = count_tokens(policy), INSTRUCTIONS
    for turn in range(6):
        seen.clear()
        sampler.sample(ask([(*(history := history + (turn,) * 20), 50, 51)]), 1.0, 1)
    assert sum(seen) == 2 * 20 + 2


def test_the_kept_states_stay_within_the_capacity_and_keep_the_instructions():
    policy = policy_of()
    cache, seen = StateCache(policy.model, 400, 2048), count_tokens(policy)
    for task in range(0, 40, 2):
        cache.prefill([(*INSTRUCTIONS, task), (*INSTRUCTIONS, task + 1)])
        assert 0 < cache.size <= 400
    assert sum(seen) == len(INSTRUCTIONS) + 40
