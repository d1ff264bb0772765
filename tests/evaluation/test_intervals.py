import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from helpers import make_group
from trimtab.evaluation.intervals import paired_interval, success_interval
from trimtab.evaluation.results import Results


@given(st.integers(0, 200), st.integers(1, 200))
def test_the_success_interval_is_scipys_wilson_interval(wins, losses):
    expected = binomtest(wins, wins + losses).proportion_ci(method="wilson")
    found = success_interval([1.0] * wins + [0.0] * losses)
    assert found == pytest.approx((wins / (wins + losses), *expected), abs=1e-9)


@pytest.mark.parametrize(("tasks", "gains", "losses"), [(32, 0.1, 0.1), (128, 0.25, 0.03)])
def test_the_paired_interval_covers_the_truth(tasks, gains, losses):
    chances = [gains, losses, 1 - gains - losses]
    draws = np.random.default_rng(0).choice([1.0, -1.0, 0.0], (1000, tasks), p=chances)
    intervals = [paired_interval(row.tolist()) for row in draws]
    assert 0.93 <= np.mean([low <= gains - losses <= high for _, low, high in intervals]) <= 0.99


def test_one_win_or_none_proves_nothing():
    assert paired_interval([1.0]).low < 0
    assert paired_interval([0.0] * 50).low < 0 < paired_interval([0.0] * 50).high


def test_results_pair_by_task_and_not_by_place():
    ours = Results([make_group([1, 1], "a"), make_group([1, 0], "b"), make_group([], "broken")])
    theirs = Results([make_group([1], "broken"), make_group([0, 0], "b"), make_group([1, 1], "a")])
    assert ours.summary()["tasks"] == 2
    assert ours.gain_over(theirs)["difference"] == 0.25
