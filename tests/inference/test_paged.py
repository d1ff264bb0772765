"""The GPU's sampler, run on a CPU without its kernel and its graphs, against the CPU's sampler."""

import gc
import random
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import NoReadBack, family_policy, make_policy
from trimtab.errors import DivergedError, SettingsError
from trimtab.inference.base import SamplingRequest
from trimtab.inference.local import local_sampler
from trimtab.inference.paged import cache, decoder
from trimtab.inference.paged.sampler import PagedSampler
from trimtab.inference.prefix_cache import PrefixCacheSampler
from trimtab.inference.sampling import sample_tokens
from trimtab.models.budgets import TokenCosts
from trimtab.models.kernels import paged_attention


class EvenThenFixed:
    """A grammar that allows even ids, and then only one token."""

    def allowed_after(self, reply):
        return torch.tensor([7] if len(reply) == 2 else range(4, 200, 2)).numpy()


def requests_of(seed, count=11, **options):
    rng = random.Random(seed)
    stem = tuple(rng.choices(range(4, 200), k=45))
    prompts = [stem[: rng.randint(1, 45)] + stem[: rng.randint(0, 3)] for _ in range(4)]
    return [SamplingRequest(rng.choice(prompts), at, **options) for at in range(count)]


def assert_same(found, expected):
    assert [(a.ids, a.stop_reason) for a in found] == [(b.ids, b.stop_reason) for b in expected]
    for a, b in zip(found, expected, strict=True):
        assert a.logprobs == pytest.approx(b.logprobs, abs=1e-4)


def count_tokens(policy):
    seen = []
    policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].numel())
    )
    return seen


@given(st.integers(0, 1000), st.sampled_from([3, 256, 700]), st.sampled_from([0.1, 3, 50]))
def test_the_device_draws_the_tokens_that_the_host_draws(seed, vocabulary, spread):
    generator = torch.Generator().manual_seed(seed)
    logits = spread * torch.randn(16, vocabulary, generator=generator)
    logits[::2, 1::2] = -torch.inf
    uniforms = torch.rand(16, 1, dtype=torch.float64, generator=generator)
    uniforms[0] = 0
    expected = sample_tokens(logits, 1.0, range(16), uniforms[:, 0].tolist(), [None] * 16).ids
    assert decoder.draw_tokens(logits.log_softmax(1), uniforms)[:, 0].tolist() == expected
    last = decoder.draw_tokens(logits.log_softmax(1), torch.full_like(uniforms, 1 - 2**-53))
    assert logits.gather(1, last).isfinite().all()


@pytest.mark.parametrize("family", ["Qwen3", "Gemma 2", "Gemma 4", "gpt-oss", "GLM-MoE-Lite"])
@pytest.mark.parametrize("cache_tokens", [70, 10_000])
def test_turns_match_the_cpu_sampler_whatever_is_evicted(family, cache_tokens):
    policy = family_policy(family, cache_tokens=cache_tokens)
    policy.chat_tokenizer.stop_ids = frozenset(range(0, 300, 17))
    paged, reference, requests = PagedSampler(policy), PrefixCacheSampler(policy), requests_of(0)
    for temperature in (1.0, 0.0, 0.7):
        found = paged.sample(requests, temperature, 11)
        assert_same(found, reference.sample(requests, temperature, 11))
        requests = [
            SamplingRequest(request.prompt + result.ids + (9, 9), request.seed + 100)
            for request, result in zip(requests, found, strict=True)
        ]
    assert paged._cache.pool.slots < cache_tokens + 70


def test_grammars_and_completion_checks_hold_beside_free_replies():
    policy = make_policy()
    requests = [
        *requests_of(1, 3, grammar=EvenThenFixed()),
        *requests_of(2, 3, is_complete=lambda ids: len(ids) == 10),
        SamplingRequest((5,), 0),
    ]
    found = PagedSampler(policy).sample(requests, 1.0, 12)
    assert_same(found, PrefixCacheSampler(policy).sample(requests, 1.0, 12))
    assert (found[0].ids[2], found[0].logprobs[2], len(found[3].ids)) == (7, 0.0, 10)


def test_a_later_turn_computes_only_its_new_tokens_until_the_weights_change():
    policy = make_policy()
    sampler, seen, prompt = PagedSampler(policy), count_tokens(policy), tuple(range(4, 104))
    replies = sampler.sample([SamplingRequest(prompt, seed) for seed in range(8)], 1.0, 3)
    assert seen == [99, 8, 8, 8]
    later = [SamplingRequest(prompt + replies[0].ids + (5, 6), 0)]
    sampler.sample(later, 1.0, 1)
    sampler.update_weights(1)
    assert sampler.sample(later, 1.0, 1)[0].version == 1
    assert seen[4:] == [2, 8, 104, 8]


def test_a_step_reads_nothing_back(monkeypatch):
    # The reference kernel is the one part that a GPU does not run.
    monkeypatch.setattr(paged_attention, "reference_attention", lambda query, *_: query.clone())
    sampler = PagedSampler(make_policy())
    sampler.sample(requests_of(0, grammar=EvenThenFixed()), 1.0, 1)
    ((buffers, _),) = sampler._decoder._steps.values()
    buffers.blocks[:, 2].sub_(1)
    with torch.no_grad(), NoReadBack():
        sampler._decoder.step(buffers, 1.0)
    assert buffers.step.item() == 2


def test_diverged_weights_are_reported_and_leave_no_stale_cache():
    policy, requests = make_policy(), requests_of(0)
    sampler, weight = PagedSampler(policy), policy.model.model.layers[0].input_layernorm.weight
    expected, original = sampler.sample(requests, 1.0, 4), weight.detach().clone()
    sampler.sleep()
    weight.data.fill_(torch.nan)
    with pytest.raises(DivergedError):
        sampler.sample(requests, 1.0, 4)
    weight.data.copy_(original)
    assert_same(sampler.sample(requests, 1.0, 4), expected)


@pytest.mark.parametrize("slots", [1000, 5])
def test_running_out_of_memory_shrinks_the_cache_with_a_message(slots, monkeypatch, messages):
    policy, requests = make_policy(), requests_of(0, 100)
    policy.logprob_model.callback, grow = messages, cache.KVPool.grow

    def limited(pool, size):
        if size > slots:
            raise torch.OutOfMemoryError
        grow(pool, size)

    monkeypatch.setattr(cache.KVPool, "grow", limited)
    if slots == 5:
        with pytest.raises(SettingsError, match="out of memory"):
            PagedSampler(policy).sample(requests, 1.0, 12)
        return
    found = PagedSampler(policy).sample(requests, 1.0, 12)
    assert_same(found, PrefixCacheSampler(policy).sample(requests, 1.0, 12))
    assert "compute.cache_tokens" in messages.texts[0]


def test_the_start_up_check_names_a_wrong_kernel(monkeypatch):
    policy = family_policy("Qwen3")
    assert PagedSampler(policy).check() is None
    monkeypatch.setattr(paged_attention, "reference_attention", lambda query, *_: query.clone())
    assert "log-probabilities are off by" in PagedSampler(policy).check()


def test_sleeping_frees_the_pool_at_once():
    sampler = PagedSampler(make_policy())
    sampler.sample(requests_of(0), 1.0, 2)
    pool = weakref.ref(sampler._cache.pool)
    gc.disable()
    try:
        sampler.sleep()
        assert pool() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("family", ["Qwen3", "Gemma 4", "GLM-MoE-Lite"])
def test_the_cache_budget_counts_what_the_pool_holds(family):
    policy = family_policy(family)
    sampler = PagedSampler(policy)
    sampler.sample(requests_of(0, 1), 1.0, 1)
    held = sum(each[0].numel() for layer in sampler._cache.pool._layers for each in layer)
    assert TokenCosts.of(policy.model.config).cached == held


@pytest.mark.parametrize(
    ("family", "prefix_tree"), [("Qwen3", True), ("Qwen3", False), ("Qwen3.5", True)]
)
def test_the_other_local_samplers_shrink_their_cache_too(family, prefix_tree, messages):
    policy, requests = family_policy(family, prefix_tree=prefix_tree), requests_of(0, 50)
    expected, policy.logprob_model.callback = (
        local_sampler(policy).sample(requests, 1.0, 5),
        messages,
    )
    seen = count_tokens(policy)

    def fail_once(*_):
        if len(seen) == 3:
            raise torch.OutOfMemoryError

    policy.model.get_input_embeddings().register_forward_pre_hook(fail_once)
    assert_same(local_sampler(policy).sample(requests, 1.0, 5), expected)
    assert len(messages.texts) == 1


def test_a_recurrent_models_prefill_keeps_to_tokens_per_pass():
    policy = family_policy("Qwen3.5", tokens_per_pass=100)
    seen, requests = count_tokens(policy), [SamplingRequest((at,) * 40, 0) for at in range(5, 14)]
    local_sampler(policy).sample(requests, 1.0, 1)
    assert max(seen) == 80
