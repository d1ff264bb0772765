import random
from collections import Counter

import numpy as np
import pytest
import torch

from helpers import make_policy
from trimtab.chat.formats import TagFormat
from trimtab.chat.grammar import Grammars
from trimtab.episodes import Row, StopReason
from trimtab.errors import TrimtabError
from trimtab.inference.base import SamplingRequest
from trimtab.inference.hf import HFSampler
from trimtab.inference.prefix_cache import PrefixCacheSampler

ACTIONS = ("left", "left twice", "up")


def requests(count=24, grammar=None, first_seed=0):
    rng = random.Random(0)
    prompts = [(*range(30), *rng.choices(range(4), k=rng.randint(0, 9))) for _ in range(6)]
    return [SamplingRequest(prompts[at % 6], first_seed + at, grammar) for at in range(count)]


def assert_same(samples, expected):
    assert [sample.ids for sample in samples] == [sample.ids for sample in expected]
    for sample, other in zip(samples, expected, strict=True):
        assert sample.logprobs == pytest.approx(other.logprobs, abs=2e-4)
        assert sample.stop_reason == other.stop_reason


@pytest.mark.parametrize("temperature", [0.0, 0.05, 1.0])
@pytest.mark.parametrize("compute", [{}, {"cache_tokens": 60, "tokens_per_pass": 7}], ids=str)
def test_the_tree_samples_what_the_plain_path_does_with_a_cold_or_warm_cache(temperature, compute):
    tree, plain = (
        PrefixCacheSampler(make_policy(**compute)),
        HFSampler(make_policy(prefix_tree=False)),
    )
    for asked in (requests(12), requests(), requests(first_seed=100)):
        assert_same(tree.sample(asked, temperature, 9), plain.sample(asked, temperature, 9))


def test_the_samplers_log_probs_are_the_trainers_at_the_same_temperature():
    policy, asked = make_policy(), requests()
    samples = PrefixCacheSampler(policy).sample(asked, 0.7, 9)
    rows = [Row.of_turn(r.prompt, sample.ids) for r, sample in zip(asked, samples, strict=True)]
    logp, _, mask = policy.logprob_model.compute_logprobs(rows, 0.7)
    reported = [value for sample in samples for value in sample.logprobs]
    assert logp[mask].tolist() == pytest.approx(reported, abs=1e-4)


def test_tokens_are_drawn_with_the_models_probabilities():
    policy, draws = make_policy(), 4000
    sampler, counts = PrefixCacheSampler(policy), Counter()
    for half in (range(draws // 2), range(draws // 2, draws)):  # Cold, then cached.
        samples = sampler.sample([SamplingRequest((1, 2, 3), seed) for seed in half], 0.2, 1)
        counts.update(sample.ids[0] for sample in samples)
    with torch.no_grad():
        chances = (policy.model(torch.tensor([[1, 2, 3]])).logits[0, -1] / 0.2).softmax(0).numpy()
    found = np.array([counts[token] for token in range(len(chances))])
    assert 0.1 < chances.max() < 0.9
    assert (abs(found - draws * chances) <= 4 * np.sqrt(draws * chances) + 2).all()


def test_a_sample_depends_on_its_seed_and_not_on_its_neighbours():
    asked = requests()
    together = PrefixCacheSampler(make_policy()).sample(asked, 1.0, 9)
    assert_same(PrefixCacheSampler(make_policy()).sample(asked[::-5], 1.0, 9), together[::-5])
    assert len({sample.ids for sample in together}) == len(asked)


def test_known_prefixes_cost_nothing_until_the_weights_change():
    policy, seen = make_policy(), []
    policy.model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].numel())
    )
    sampler, asked = (
        PrefixCacheSampler(policy),
        [SamplingRequest(tuple(range(50)), seed) for seed in range(8)],
    )
    before = sampler.sample(asked, 0.0, 4)
    assert sampler.sample(asked, 0.0, 4) == before
    assert seen == [50, 1, 1, 1]

    policy.model.load_state_dict(make_policy(seed=1).model.state_dict())
    sampler.update_weights(1)
    assert_same(sampler.sample(asked, 0.0, 4), HFSampler(policy).sample(asked, 0.0, 4))


@pytest.mark.parametrize("sampler", [PrefixCacheSampler, HFSampler])
@pytest.mark.parametrize(("thinking", "think_tokens"), [(True, 0), (True, 5), (False, 5)])
def test_a_grammar_makes_an_untrained_model_reply_validly(sampler, thinking, think_tokens):
    policy, tags = make_policy(), TagFormat(thinking)
    grammar = Grammars(policy.chat_tokenizer, tags, think_tokens)(ACTIONS)
    samples = sampler(policy).sample(requests(40, grammar), 1.0, 30)
    texts = [policy.chat_tokenizer.decode_reply(sample.ids) for sample in samples]
    assert all(tags.parse(text).well_formed for text in texts)
    assert {tags.parse(text).actions[0] for text in texts} == set(ACTIONS)
    assert (len(set(texts)) > len(ACTIONS)) == bool(thinking and think_tokens)
    assert {sample.stop_reason for sample in samples} == {StopReason.END_OF_REPLY}


def test_diverged_weights_are_an_error_and_not_a_sample():
    policy = make_policy()
    policy.model.lm_head.weight.data[7] = torch.nan
    with pytest.raises(TrimtabError, match="not finite"):
        PrefixCacheSampler(policy).sample(requests(), 1.0, 3)


def test_episodes_that_outgrow_the_cache_pay_only_for_the_part_that_does_not_fit():
    def last_turn(cache_tokens):
        policy, seen = make_policy(cache_tokens=cache_tokens), []
        policy.model.get_input_embeddings().register_forward_pre_hook(
            lambda _, inputs: seen.append(inputs[0].numel())
        )
        sampler = PrefixCacheSampler(policy)
        asked = [SamplingRequest((first, *range(40)), first) for first in range(8)]
        for _ in range(4):
            seen.clear()
            samples = sampler.sample(asked, 1.0, 2)
            asked = [
                SamplingRequest((*each.prompt, *sample.ids, 5), each.seed)
                for each, sample in zip(asked, samples, strict=True)
            ]
        return samples, sum(seen)

    # All eight histories are 400 tokens, so they run in one batch, in two, and in three.
    (expected, all_held), (_, in_two), (samples, in_three) = map(last_turn, (1000, 370, 160))
    assert_same(samples, expected)
    assert all_held == in_two < in_three < 6 * 50
