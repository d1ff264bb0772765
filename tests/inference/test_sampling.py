import math

import numpy as np
import pytest
import torch

from trimtab.errors import DivergedError
from trimtab.inference.sampling import sample_tokens

LOGITS = torch.tensor([[0.1, 0.2, 0.4, 0.3], [0.7, 0.1, 0.1, 0.1]]).log()


def test_the_likeliest_token_comes_first_and_the_others_follow_by_id():
    sampled = sample_tokens(LOGITS, 1.0, [0] * 5 + [1], [0, 0.39, 0.45, 0.6, 0.99, 0.6], [None] * 6)
    assert sampled.ids == [2, 2, 0, 1, 3, 0]
    assert np.exp(sampled.logprobs) == pytest.approx([0.4, 0.4, 0.1, 0.2, 0.3, 0.7])
    assert sampled.top_ids == [2, 0]
    assert np.exp(sampled.top_logprobs) == pytest.approx([0.4, 0.7])


def test_allowed_tokens_are_renormalized_for_their_own_sequence_only():
    allowed = np.array([0, 3])
    sampled = sample_tokens(LOGITS, 1.0, [0, 0, 0], [0.7, 0.8, 0], [allowed, allowed, None])
    assert sampled.ids == [3, 0, 2]
    assert np.exp(sampled.logprobs) == pytest.approx([0.75, 0.25, 0.4])
    assert sampled.top_ids == [2, 0]


@pytest.mark.parametrize(("temperature", "probability"), [(0.0, 0.4), (0.5, 16 / 30)])
def test_log_probs_are_taken_at_the_temperature(temperature, probability):
    (logprob,) = sample_tokens(LOGITS, temperature, [0], [0.0], [None]).logprobs
    assert math.exp(logprob) == pytest.approx(probability)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_logits_that_are_not_finite_are_an_error(bad):
    with pytest.raises(DivergedError):
        sample_tokens(torch.tensor([[0.0, bad]]), 1.0, [0], [0.5], [None])
