"""Collection that runs ahead of training."""

import math
import threading

import pytest
import torch

from helpers import lake_task, lake_tasks, make_rollouts
from loops import Crash, finish, untimed
from trimtab.algorithms.losses import importance_weights
from trimtab.algorithms.settings import CorrectionSettings
from trimtab.envs.frozenlake import FrozenLake
from trimtab.episodes import episodes_of, turns_of
from trimtab.errors import TransientError
from trimtab.training.state import RLState


def watch(loop, before_learning):
    learn = loop.learner.update

    def watched(batch, settings, limits, schedules, iteration, *others):
        before_learning(batch, iteration)
        return learn(batch, settings, limits, schedules, iteration, *others)

    object.__setattr__(loop.learner, "update", watched)


@pytest.mark.parametrize("bound", [1, 3])
def test_it_learns_and_no_turn_is_older_than_the_bound(make_loop, bound):
    sizes = {"groups": 8, "iterations": 14, "learning_rate": 2e-3, "minibatch_rows": 48}
    loop, lags = make_loop(tasks=[lake_task("OO PG OO")], max_staleness=bound, **sizes), []
    watch(
        loop,
        lambda batch, version: lags.append(
            [version - turn.policy_version for turn in turns_of(episodes_of(batch.kept))]
        ),
    )
    records = finish(loop).records
    assert records[0]["success"] < 0.5 < 0.7 < max(each["success"] for each in records)
    assert 0 <= min(map(min, lags)) < max(map(max, lags)) <= bound
    for record, own in zip(records, lags, strict=True):
        assert record["policy_lag_max"] == max(own)
        assert record["policy_lag/1"] == own.count(1) / len(own)
        assert ("correction_bounded" in record) == (record["sampler_gap"] >= 1e-3)


def test_episodes_are_played_while_the_learner_works(make_loop):
    is_learning, has_played = threading.Event(), threading.Event()
    late = lake_tasks(8)

    class Waiting(FrozenLake):
        def reset(self, task, seed):
            if threading.current_thread().name.endswith("_1"):  # The second batch's thread.
                assert is_learning.wait(60)
                has_played.set()
            return super().reset(task, seed)

    def meet(*_):
        is_learning.set()
        assert has_played.wait(60)

    loop = make_loop(tasks=late, rollouts=make_rollouts(Waiting), max_staleness=1, iterations=2)
    watch(loop, meet)
    assert finish(loop).iteration == 2


def test_what_a_collapsed_policy_played_is_dropped_and_counted(make_loop):
    loop = make_loop(tasks=lake_tasks(48, size=2), max_staleness=2, iterations=7)
    weights = next(loop.learner.engine.logprob_model.parameters()).data
    watch(loop, lambda _, iteration: iteration == 2 and weights.fill_(math.nan))
    state = finish(loop)
    after = state.records[state.guard.rolled_back_at :]
    assert state.guard.rollbacks == 1
    assert [each["groups_stale"] > 0 for each in after] == [True, False, False, False]
    assert [each["diverged_share"] for each in after] == [0] * 4
    assert after[0]["policy_lag_max"] == 0
    for record in after:
        dropped = sum(count for key, count in record.items() if key.startswith("tokens_dropped"))
        assert record["tokens_sampled"] == record["tokens_trained"] + dropped


def test_an_interrupted_run_repeats_no_iteration_and_leaves_no_thread(make_loop):
    threads, broken = threading.active_count(), make_loop(max_staleness=2, iterations=5)
    broken.callback = Crash(3)
    with pytest.raises(KeyboardInterrupt):
        finish(broken)
    resumed = make_loop(max_staleness=2, iterations=5)
    before = resumed.checkpoints.restore(resumed.learner, RLState).records
    records = finish(resumed).records
    assert (len(before), records[:2], len(records)) == (2, before, 5)
    assert threading.active_count() == threads


@pytest.mark.parametrize("syncs", range(2, 8))
def test_wherever_the_sampler_is_lost_no_finished_iteration_is(make_loop, syncs):
    settings = {"iterations": 4, "validation": {"every": 2}}
    broken, learned = make_loop(**settings), []
    broken.checkpoints._time_share, sync, left = (
        1e-9,
        broken.sampler.update_weights,
        iter(range(syncs - 1)),
    )

    def failing(version):
        if next(left, None) is None:
            raise TransientError("The server is down.")
        sync(version)

    broken.sampler.update_weights = failing
    watch(broken, lambda _, iteration: learned.append(iteration))
    with pytest.raises(TransientError):
        finish(broken)
    expected = finish(make_loop("unbroken", **settings))
    resumed = make_loop(**settings)
    watch(resumed, lambda _, iteration: learned.append(iteration))
    assert untimed(finish(resumed)) == untimed(expected)
    assert learned == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("name", "expected"), [("truncate", [0.25, 0.75, 1.5, 2]), ("mask", [0, 0.75, 1.5, 0])]
)
def test_importance_weights(name, expected):
    log_ratio, settings = torch.tensor([0.25, 0.75, 1.5, 4]).log(), CorrectionSettings(name=name)
    assert importance_weights(log_ratio, settings).tolist() == pytest.approx(expected)
    assert importance_weights(log_ratio * 1e-5, settings) is None
    assert importance_weights(log_ratio, CorrectionSettings(name="none")) is None
