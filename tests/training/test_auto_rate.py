"""The learning rate and the clip range that set themselves."""

import math

import pytest
import torch

from helpers import lake_tasks
from loops import finish
from trimtab.algorithms.losses import LossInputs, gspo, update_kl
from trimtab.algorithms.schedules import ScheduleState
from trimtab.algorithms.settings import LossSettings


@pytest.mark.parametrize(
    ("kl", "factor"),
    [(0.01, 1), (0.16, 0.5), (0.01 / 1.5**4, 1.5), (0, 2), (99, 0.25), (math.nan, 0.25)],
)
def test_the_rate_moves_halfway_to_its_target_within_bounds(kl, factor):
    state = ScheduleState()
    assert state.auto_rate(10_000, 0.01) == pytest.approx(5e-4)
    state.adapt_rate(kl, 0.01)
    assert state.auto_rate(10_000, 0.01) == pytest.approx(factor * 5e-4)


@pytest.mark.parametrize(("kl", "limit"), [(0, 7e-3), (99, 3e-5)])
def test_a_kl_that_does_not_respond_cannot_drive_the_rate_to_an_extreme(kl, limit):
    state = ScheduleState()
    for _ in range(99):
        state.adapt_rate(kl, 0.01)
    assert state.auto_rate(10_000, 0.01) == pytest.approx(limit)


MASK = torch.tensor([[True, False, False, False], [True] * 4])


def test_the_kl_of_an_update_follows_its_formula():
    logp = torch.tensor([[-5.0, 9, 9, 9], [0.2, -0.2, 0, 0.4]])
    expected = (1 + 0.04 + 0.04 + 0.16) / 2 / (1 + 2)
    assert update_kl(logp, torch.zeros(2, 4), MASK) == pytest.approx(expected)


@pytest.mark.parametrize(("ratio", "advantage", "bound"), [(1.3, 1, 1.2), (0.85, -1, 0.9)])
def test_a_reply_four_times_as_long_has_half_the_clip_range(ratio, advantage, bound):
    settings = LossSettings(name="gspo", clip_low=0.2, clip_high=0.4, clip_by_length=True)
    ones = torch.ones(2, 4)
    loss = gspo(LossInputs(math.log(ratio) * ones, 0 * ones, advantage * ones, MASK), settings)
    assert loss.clipped[:, 0].tolist() == [False, True]
    assert loss.values[:, 0].tolist() == pytest.approx([-advantage * ratio, -advantage * bound])


def test_a_run_reaches_its_target_from_far_away(make_loop):
    sizes = {"iterations": 12, "groups": 8, "tasks": lake_tasks(48, size=3)}
    records = finish(make_loop(algorithm="sampo_plus", learning_rate="auto", **sizes)).records
    kls = torch.tensor([record["kl_update"] for record in records])
    assert kls[0] < 0.02 / 4
    assert 0.02 / 3 < kls[-5:].median() < 0.02 * 3
