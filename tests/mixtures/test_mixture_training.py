"""Weights, reward scales, the guard and the gate, with several environments."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import lake_tasks, make_group
from loops import Crash, finish, untimed
from trimtab.build import Builder
from trimtab.callbacks import Callback
from trimtab.episodes import Task, episodes_of, turns_of
from trimtab.evaluation.comparison import Scorecard
from trimtab.evaluation.gate import check_promotion
from trimtab.evaluation.results import Results
from trimtab.evaluation.settings import PromotionSettings
from trimtab.settings import check_settings
from trimtab.training.shuffling import part_at, task_stream
from trimtab.training.state import ValidationResult, events_of

TASKS = [task.in_part(part) for part in "ab" for task in lake_tasks(8, size=2)]


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6), st.integers(0, 10**9))
def test_any_stretch_of_the_stream_has_each_parts_share(listed, start):
    weights = dict(zip("abcdef", listed, strict=False))
    stretch = [part_at(position, weights) for position in range(start, start + 60)]
    for name, weight in weights.items():
        numbers = [number for part, number in stretch if part == name]
        assert abs(len(numbers) - 60 * weight / sum(listed)) <= 1 + len(listed) * weight / sum(
            listed
        )
        assert all(b - a == 1 for a, b in pairwise(numbers))


def test_a_part_with_few_tasks_repeats_them_evenly():
    sizes = {"few": 3, "many": 500}
    tasks = [Task(str(n), {}).in_part(name) for name in sizes for n in range(sizes[name])]
    drawn = Counter(
        task.id for task in map(task_stream(tasks, {"few": 3, "many": 1}, 0), range(40))
    )
    assert [drawn.pop(f"few/{n}") for n in range(3)] == [10] * 3
    assert list(drawn.values()) == [1] * 10


class Groups(Callback):
    def __init__(self):
        self.kept = []

    def on_groups(self, metrics, groups):
        self.kept += groups


@pytest.fixture
def mixed_loop(warm_start, tmp_path):
    @contextmanager
    def make(folder, scale=1, callback=None, **rl):
        lake = {"env": {"name": "frozenlake", "size": 2}}
        parts = {"a": lake, "b": lake | {"rewards": {"env": {"weight": scale}}}}
        defaults = {"engine": "torch", "iterations": 2, "groups": 8, "group_size": 4}
        given = {
            "model": {"name": "scratch"},
            "env": {"name": "mix", "parts": parts},
            "prompt": {"history": 0, "system": "Lake"},
            "rollout": {"max_turns": 2, "max_reply_tokens": 8},
            "rl": defaults | {"diagnostics": {"reasoning_every": 0}} | rl,
            "checkpoints": {"time_share": 1},
        }
        build = Builder(check_settings(given, "test"), tmp_path, callback or Callback())
        checkpoints = build.checkpoints("rl", tmp_path / folder)
        with build.rl_trainer(warm_start, TASKS, TASKS, checkpoints) as trainer:
            yield trainer

    return make


@pytest.mark.parametrize(
    "method",
    [
        {"algorithm": "sampo", "advantage": {"norm": "mean"}},
        {"algorithm": "empg", "advantage": {"norm": "mean"}},
        {"algorithm": "starpo_s", "advantage": {"critic_share": 0.5}},
        {
            "algorithm": "grpo",
            "filter": {"name": "variance", "rule": "top_p_softmax", "value": 0.6},
        },
    ],
    ids=lambda method: method["algorithm"],
)
def test_rewards_1000_times_larger_change_no_advantage(mixed_loop, method):
    runs = {}
    for scale in (1, 1000):
        with mixed_loop(str(scale), scale, seen := Groups(), **method) as loop:
            loop.step(), loop.step()
        runs[scale] = seen.kept, loop.state.records[-1]
    (small, small_record), (large, large_record) = runs.values()
    assert [group.task for group in small] == [group.task for group in large]
    assert {group.task.part for group in large} == {"a", "b"}
    before, after = ([t.advantage for t in turns_of(episodes_of(each))] for each in (small, large))
    assert after == pytest.approx(before, abs=1e-4)
    assert any(after)
    # People still see the rewards that the environment gave.
    assert max(episode.total_reward for episode in episodes_of(large)) == pytest.approx(1000)
    for name in ("env/b/reward", "env/b/reward_scale"):
        assert large_record[name] == pytest.approx(1000 * small_record[name])


def test_a_resumed_mixture_gives_the_same_run(mixed_loop):
    with mixed_loop("whole", 10, iterations=3) as loop:
        whole = finish(loop)
    with mixed_loop("cut", 10, Crash(3), iterations=3) as loop, pytest.raises(KeyboardInterrupt):
        finish(loop)
    with mixed_loop("cut", 10, iterations=3) as loop:
        assert loop.state.iteration == 2
        assert untimed(finish(loop)) == untimed(whole)


def test_asynchronous_rollouts_take_a_mixture(mixed_loop):
    with mixed_loop("run", algorithm="grpo", max_staleness=1) as loop:
        assert [each["env/b/groups_sampled"] for each in finish(loop).records] == [4, 4]


def groups_with(**wins):
    """Returns 200 tasks for each part, of which the first `wins` succeed."""
    return [
        replace(group := make_group([float(n < count)], str(n)), task=group.task.in_part(part))
        for part, count in wins.items()
        for n in range(200)
    ]


@pytest.mark.parametrize(
    ("results", "collapses"),
    [
        ([(150, 50), (150, 50), (60, 140)], True),
        # Each step is too small, and the mean rises.
        ([(150, 20), (135, 50), (120, 80), (120, 80)], True),
        ([(150, 50), (145, 80), (155, 75)], False),
    ],
)
def test_the_guard_sees_one_part_collapse_while_the_mean_holds(mixed_loop, results, collapses):
    left = (groups_with(a=a, b=b) for a, b in results)
    with mixed_loop("run", iterations=5, groups=4, validation={"every": 1}) as loop:

        def validate():
            groups = next(left, None) or groups_with(a=160, b=160)
            return ValidationResult.of(groups, loop.state.iteration)

        loop.guard = replace(loop.guard, validate=validate)
        state = finish(loop)
    rollbacks = [event for _, event in events_of(state.records) if event.kind == "rollback"]
    assert len(rollbacks) == collapses
    assert all("from 75.0%" in each.text and "on the part 'a'" in each.text for each in rollbacks)


def test_a_rollback_forgets_what_a_part_reached_in_the_undone_iterations(mixed_loop):
    # The second result is worse in the mean, so the rollback returns to the first.
    results = [(150, 50, 150), (132, 74, 132), (20, 20, 20), (150, 50, 150), (150, 50, 150)]
    left = (groups_with(a=a, b=b, c=c) for a, b, c in results)
    with mixed_loop("run", iterations=4, groups=4, validation={"every": 1}) as loop:
        loop.guard = replace(
            loop.guard, validate=lambda: ValidationResult.of(next(left), loop.state.iteration)
        )
        state = finish(loop)
    assert [(at, event.kind) for at, event in events_of(state.records)] == [(3, "rollback")]


@pytest.mark.parametrize("metric", ["success", "return"])
@pytest.mark.parametrize(("wins", "passes"), [(110, False), (148, True)])
def test_the_gate_refuses_a_clear_loss_on_one_part(metric, wins, passes):
    old, new = (
        Scorecard.of(Results(groups_with(a=a, b=b)), metric) for a, b in ((150, 20), (wins, 190))
    )
    verdict = check_promotion(new, old, PromotionSettings(metric=metric))
    assert verdict.checks[0].passed
    assert verdict.passed == passes
    assert ("None of 2 parts" if passes else "The part 'a' regresses") in " ".join(verdict.reasons)
