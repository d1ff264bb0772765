import math
import subprocess
import sys
from collections import Counter
from itertools import accumulate

import pytest
import torch

from helpers import LIMITS, lake_task, lake_tasks, make_rollouts, weights_of
from loops import Crash, exported_weights, finish, untimed
from trimtab.algorithms.presets import PRESETS
from trimtab.envs.frozenlake import FrozenLake
from trimtab.errors import DataError
from trimtab.training.state import RLState


@pytest.mark.parametrize("algorithm", PRESETS)
def test_every_preset_learns_through_the_one_loop(make_loop, algorithm):
    rows = 48 if PRESETS[algorithm].get("unit") is None else 16  # Two or three steps either way.
    sizes = {"groups": 8, "iterations": 10, "learning_rate": 2e-3, "minibatch_rows": rows}
    loop = make_loop(tasks=[lake_task("OO PG OO")], algorithm=algorithm, **sizes)
    records = finish(loop).records
    assert records[0]["success"] < 0.5
    assert max(record["success"] for record in records) > 0.7


EVERYTHING = {
    "algorithm": "starpo_ppo",
    "advantage": {"critic_share": 0.5, "clip": [-1, 3]},
    "entropy_floor": {"nats": 5},
    "growing_clip": {},
}


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
@pytest.mark.parametrize(
    "method",
    [
        {},
        EVERYTHING,
        {"algorithm": "sampo_plus", "learning_rate": "auto", "replay": {"expert": True}},
    ],
    ids=["sampo", "critic-and-schedules", "replay-and-auto"],
)
def test_a_run_interrupted_again_and_again_equals_an_unbroken_one(make_loop, engine, method):
    settings = {"engine": engine, "iterations": 5, "validation": {"every": 2}} | method
    unbroken = make_loop("unbroken", **settings)
    expected = finish(unbroken)
    for patience in (1, 2, 1, 2, 2):
        broken = make_loop(**settings)
        broken.callback = Crash(patience)
        with pytest.raises(KeyboardInterrupt):
            finish(broken)
    resumed = make_loop(**settings)
    assert 0 < resumed.checkpoints.restore(resumed.learner, RLState).iteration < 5
    assert untimed(finish(resumed)) == untimed(expected)
    assert torch.equal(
        weights_of(resumed.learner.engine.logprob_model),
        weights_of(unbroken.learner.engine.logprob_model),
    )
    kept = Counter(path.name.partition("-")[0] for path in resumed.checkpoints.folder.iterdir())
    assert kept.keys() == {"anchor", "best", "step"}
    assert max(kept.values()) == kept["step"] == 2


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
@pytest.mark.parametrize("cut", ["step-*4/**/*.pt", "step-*4/sizes.json", "step-*/state.json"])
def test_a_truncated_checkpoint_gives_way_to_the_one_before(make_loop, engine, cut):
    settings = {"engine": engine, "iterations": 4, "validation": {"every": 1}}
    expected = finish(loop := make_loop(**settings))
    for file in loop.checkpoints.folder.glob(cut):
        file.write_bytes(file.read_bytes()[:20])
    resumed = make_loop(**settings)
    state = resumed.checkpoints.restore(resumed.learner, RLState)
    assert state.iteration == (0 if "state" in cut else 3)
    needed = [f"best-{state.best.iteration}", f"anchor-{state.guard.last_good_checkpoint}"]
    assert not state.iteration or all((loop.checkpoints.folder / each).exists() for each in needed)
    assert untimed(finish(resumed)) == untimed(expected)
    assert (loop.checkpoints.folder / "damaged").exists()


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
def test_a_checkpoint_that_is_whole_but_will_not_load_is_never_passed_over(make_loop, engine):
    loop = make_loop(engine=engine, iterations=1)
    finish(loop)
    for file in loop.checkpoints.folder.rglob("*.pt"):
        file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(DataError, match="Cannot resume from"):
        finish(make_loop(engine=engine, iterations=1))


def test_each_task_comes_once_before_any_comes_twice(make_loop):
    played = []

    class Recording(FrozenLake):
        def reset(self, task, seed):
            played.append(task.id)
            return super().reset(task, seed)

    tasks = lake_tasks(10)
    loop = make_loop(tasks=tasks, rollouts=make_rollouts(Recording), algorithm="grpo", iterations=5)
    loop.validation_tasks = [lake_task("PG")]
    finish(loop)
    drawn = [id for id in played if id != lake_task("PG").id][:: loop.settings.group_size]
    assert sorted(drawn[:10]) == sorted(drawn[10:]) == sorted(task.id for task in tasks)
    assert drawn[:10] != drawn[10:]


def test_every_sampled_token_is_trained_once_or_dropped_with_a_reason(make_loop):
    class Flaky(FrozenLake):
        def step(self, action):
            if self._rng.random() < 0.05:
                raise RuntimeError("flaky")
            return super().step(action)

    rollouts = make_rollouts(Flaky)
    rollouts.limits = rollouts.limits.model_copy(update={"max_error_share": 1.0})
    records = finish(
        make_loop(rollouts=rollouts, iterations=8, tasks=lake_tasks(30, size=3))
    ).records
    for record in records:
        dropped = sum(count for key, count in record.items() if key.startswith("tokens_dropped"))
        assert record["tokens_sampled"] == record["tokens_trained"] + dropped
    for reason in ("flat", "surplus", "error"):
        assert sum(record[f"tokens_dropped_{reason}"] for record in records) > 0


def test_the_schedules_follow_their_formulas(make_loop):
    floor = {"nats": 5, "rate": 0.004, "max_coef": 0.05}
    state = finish(make_loop(**EVERYTHING | {"entropy_floor": floor}, iterations=4))
    assert [record["max_grad_norm"] for record in state.records] == [0.25, 0.625, 1, 1]
    bonuses = accumulate(0.004 * (5 - record["entropy"]) for record in state.records)
    coefs = [record["entropy_coef"] for record in state.records]
    assert coefs == pytest.approx([0.001 + min(bonus, 0.05) for bonus in bonuses])
    assert coefs[0] < coefs[-1] == pytest.approx(0.051)


def test_online_k_collects_more_and_passes_reuse_what_there_is(make_loop):
    def record_of(folder, **changes):
        return finish(make_loop(folder, algorithm="grpo", iterations=1, **changes)).records[0]

    plain, more, again = record_of("a"), record_of("b", online_k=3), record_of("c", passes=2)
    assert (plain["groups_sampled"], more["groups_sampled"], again["groups_sampled"]) == (4, 12, 4)
    assert again["optimizer_steps"] == 2 * plain["optimizer_steps"]
    assert again["tokens_trained"] == plain["tokens_trained"]


def test_a_tolerance_makes_groups_flat_and_a_filter_that_keeps_none_skips_the_update(make_loop):
    (record,) = finish(make_loop("a", iterations=1, filter={"tolerance": 1})).records
    assert (record["flat_share"], record["rounds"], record["groups_kept"]) == (1, 3, 0)
    strict = {"name": "variance", "rule": "top_p_linear", "value": 0}
    (record,) = finish(make_loop("b", iterations=1, filter=strict)).records
    assert "optimizer_steps" not in record


def test_success_is_measured_before_filtering(make_loop):
    hopeless = [lake_task("PO OG")] * 3
    loop = make_loop(tasks=[lake_task("PG"), *hopeless], iterations=1, group_size=8)
    (record,) = finish(loop).records
    assert (record["groups_sampled"], record["groups_kept"], record["groups_padded"]) == (12, 3, 1)
    assert 0 < record["success"] <= 0.25


class Generous(FrozenLake):
    def step(self, action):
        return super().step("right")


@pytest.mark.parametrize(
    ("kind", "pictures", "diagnosis"),
    [
        (FrozenLake, ["PO OG"], "all tasks fail"),
        (Generous, ["PG"], "all tasks succeed"),
        (Generous, ["PG", "GP"], "each task always succeeds or always fails"),
    ],
)
def test_a_run_that_cannot_learn_ends_with_a_checkpoint_and_says_why(
    make_loop, kind, pictures, diagnosis
):
    tasks = list(map(lake_task, pictures))
    loop = make_loop(tasks=tasks, rollouts=make_rollouts(kind), iterations=50, stall_iterations=2)
    state = finish(loop)
    assert [record["rounds"] for record in state.records] == [3, 3]
    assert diagnosis in state.ending.text
    assert loop.checkpoints.restore(loop.learner, RLState) == state


def test_a_budget_of_steps_counts_filtered_episodes_and_ends_with_a_validation(make_loop):
    loop = make_loop(iterations=50, env_steps=300)
    *earlier, last = records = finish(loop).records
    assert earlier[-1]["env_steps"] < 300 <= last["env_steps"]
    assert "validation_success" in last
    played = sum(each["turns"] * each["groups_sampled"] * 4 for each in records)
    assert last["env_steps"] == round(played) > sum(each["rows"] for each in records)


def test_the_filter_waits_out_its_warm_up(make_loop):
    loop = make_loop(tasks=[lake_task("PO OG")], filter={"warmup": 2}, stall_iterations=1)
    assert [record["rounds"] for record in finish(loop).records] == [1, 1, 3]


def test_the_best_policy_is_exported_even_if_it_is_the_warm_start(make_loop, warm_start):
    loop = make_loop(
        tasks=lake_tasks(32, size=2), learning_rate=1.0, iterations=2, guard={"action": "off"}
    )
    state = finish(loop)
    assert state.records[-1]["validation_success"] < state.records[0]["validation_success"]
    assert torch.equal(exported_weights(loop), weights_of(warm_start().model))


def test_the_core_imports_without_the_mlops_libraries():
    code = (
        "import sys\n"
        "absent = 'prefect dvc mlflow great_expectations deepspeed pandas pyarrow ruamel'.split()\n"
        "sys.modules.update(dict.fromkeys(absent))\n"
        "import trimtab.training.rl, trimtab.inference.local, trimtab.envs.registry\n"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_certain_turns_are_skipped_and_counted(make_loop):
    loop = make_loop(iterations=1, max_reply_prob=0.2, filter={"name": "none"})
    update, batches = loop.learner.update, []
    object.__setattr__(
        loop.learner, "update", lambda *all_: batches.append(all_[0]) or update(*all_)
    )
    (record,) = finish(loop).records
    turns = [turn for group in batches[0].kept for each in group.episodes for turn in each.turns]
    assert [turn.train for turn in turns] == [
        math.exp(sum(turn.tokens.logprobs)) <= 0.2 for turn in turns
    ]
    assert 0 < record["tokens_dropped_certain"] < record["tokens_sampled"]
    assert record["tokens_dropped_certain"] + record["tokens_trained"] == record["tokens_sampled"]


def test_shuffling_by_groups_keeps_a_groups_rows_in_one_mini_batch(make_loop):
    rollouts = make_rollouts(limits=LIMITS.model_copy(update={"max_turns": 1}))
    sizes = {"iterations": 1, "groups": 6, "group_size": 4, "minibatch_rows": 4, "passes": 2}
    loop = make_loop(rollouts=rollouts, algorithm="grpo", shuffle="groups", **sizes)
    forward, prompts = loop.learner.engine.forward, []

    def spy(rows, temperature):
        prompts.append({row.ids[: row.trained_positions[0]] for row in rows})
        return forward(rows, temperature)

    loop.learner.engine.forward = spy
    finish(loop)
    assert list(map(len, prompts)) == [1] * 12
    assert prompts[:6] != prompts[6:]
