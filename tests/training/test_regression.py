import numpy as np
import pytest

from trimtab.training.guard import find_regression, has_entropy_risen_first
from trimtab.training.state import ValidationResult


def result_of(success, reward=None, valid=1.0):
    reward = success if reward is None else reward
    by_task = {
        str(task): {"success": float(won), "reward": float(earned), "valid_format": valid}
        for task, (won, earned) in enumerate(zip(success, reward, strict=True))
    }
    return ValidationResult(iteration=0, by_task=by_task)


def share_of_runs_flagged(tasks, chances, noise=0.0, runs=100):
    """Each run is validated once for each chance of success, with independent noise each time."""
    rng, flagged = np.random.default_rng(0), 0
    for _ in range(runs):
        best = None
        for chance in chances:
            wins = rng.random(tasks) < chance
            now = result_of(wins, wins + noise * rng.normal(size=tasks))
            if best and find_regression(best, now, 0.1):
                flagged += 1
                break
            best = max(filter(None, [best, now]), key=lambda each: each.sort_key)
    return flagged / runs


@pytest.mark.parametrize("tasks", [8, 32, 128])
@pytest.mark.parametrize(("chance", "noise"), [(0.05, 0), (0.5, 0), (0.5, 3), (0.97, 0)])
def test_noise_alone_is_seldom_taken_for_a_collapse(tasks, chance, noise):
    assert share_of_runs_flagged(tasks, [chance] * 10, noise) <= 0.06


@pytest.mark.parametrize(
    ("tasks", "before", "after"), [(32, 0.8, 0.1), (128, 0.7, 0.35), (512, 0.06, 0)]
)
def test_a_real_fall_is_seen_with_few_tasks_and_from_a_low_start(tasks, before, after):
    assert share_of_runs_flagged(tasks, [before, after]) >= 0.95


def test_a_small_fall_is_no_collapse_however_certain():
    assert not find_regression(result_of([1] * 2000), result_of([1] * 1900 + [0] * 100), 0.1)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_rewards_of_any_scale_show_a_collapse_where_nothing_ever_succeeds(scale):
    rewards = scale * np.random.default_rng(0).normal(size=64)
    before, after = result_of([0] * 64, rewards), result_of([0] * 64, rewards - 2 * scale)
    assert find_regression(before, after, 0.1) == "reward"
    assert not find_regression(after, before, 0.1)


def test_garbled_replies_are_a_collapse_unless_they_win_more():
    before = result_of([0] * 32)
    assert find_regression(before, result_of([0] * 32, valid=0), 0.1) == "valid_format"
    assert not find_regression(before, result_of([1] + [0] * 31, valid=0), 0.1)


@pytest.mark.parametrize(
    ("entropies", "kls", "expected"),
    [
        ([0.2, 0.3, 0.5, 3.0], [0, 0, 0.01, 0.3], True),
        ([0.2, 0.2, 0.3, 0.5], [0.3, 0, 0, 0], True),  # An earlier large update did no harm.
        ([0.2, 0.2, 3.0], [0, 0, 0.3], False),  # The rise came with a large update,
        ([0.2, 0.2, 3.0], [0, 0.3, 0], False),  # or right after one.
        ([0.2, 0.5, 0.3], [0, 0, 0], False),  # The entropy came down again.
        ([0.2, 0.1, 0.3], [0, 0, 0], False),
        ([], [], False),
    ],
)
def test_a_rise_in_entropy_is_a_cause_only_if_it_came_before_large_updates(
    entropies, kls, expected
):
    records = [{"entropy": h, "kl_old": kl} for h, kl in zip(entropies, kls, strict=True)]
    without_update = {"success": 0.0}
    assert has_entropy_risen_first([*records, without_update]) == expected
