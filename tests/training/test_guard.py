"""The guard, on real runs into which a fault is injected."""

import math
import random
from dataclasses import replace

import pytest
import torch

from helpers import lake_task, lake_tasks, make_rollouts, weights_of
from loops import Crash, exported_weights, finish, untimed
from trimtab.callbacks import Callback
from trimtab.envs.frozenlake import FrozenLake
from trimtab.training.state import RLState, ValidationResult, events_of

TASKS = lake_tasks(48, size=3)


class Sabotage(Callback):
    """Calls `fault` in place of each optimizer step of these iterations."""

    def __init__(self, loop, iterations, fault):
        self.engine, self.messages, self.weights = loop.learner.engine, [], {}
        step = self.engine.step
        self.engine.step = lambda *args: (
            fault(self.engine, step, *args) if self.done + 1 in iterations else step(*args)
        )
        loop.callback = self

    def on_progress(self, label, done, total, note=""):
        self.done = done
        self.weights[done] = weights_of(self.engine.logprob_model).clone()

    def on_message(self, text):
        self.messages.append(text)


def thousandfold(engine, step, rate, norm):
    return step(1000 * rate, norm)


def nan_gradient(engine, step, rate, norm):
    next(engine.logprob_model.parameters()).grad[0] = math.nan
    return step(rate, norm)


def nan_weights(engine, step, rate, norm):
    taken = step(rate, norm)
    next(engine.logprob_model.parameters()).data.fill_(math.nan)
    return taken


def kinds(state):
    return [event.kind for _, event in events_of(state.records)]


@pytest.fixture
def guarded(make_loop):
    def make(folder="run", **changes):
        return make_loop(folder, TASKS, **{"iterations": 8, "validation": {"every": 2}} | changes)

    return make


@pytest.mark.parametrize("engine", ["torch", "deepspeed"])
@pytest.mark.parametrize("fault", [thousandfold, nan_weights])
@pytest.mark.parametrize("at", [1, 5])
def test_a_rollback_restores_the_last_good_policy_and_goes_on(guarded, engine, fault, at):
    loop = guarded(engine=engine)
    seen = Sabotage(loop, {at}, fault)
    state = finish(loop)
    ((iteration, event),) = [
        each for each in events_of(state.records) if each[1].kind != "nonfinite"
    ]
    assert (event.kind, state.iteration) == ("rollback", 8)
    assert iteration <= at + 1
    restored = [
        done for done in range(at) if torch.equal(seen.weights[done], seen.weights[iteration])
    ]
    assert restored == [at - 1]
    assert f"Iteration {iteration}: {event.text}" in seen.messages
    rates = [record["learning_rate"] for record in state.records]
    assert rates == [1e-3] * iteration + [2.5e-4] * (8 - iteration)
    assert state.records[-1]["optimizer_steps"]
    assert state.records[-1]["valid_format"] > 0.8


@pytest.mark.parametrize("action", ["off", "warn", "stop", "rollback"])
@pytest.mark.parametrize("fault", [thousandfold, nan_weights, nan_gradient])
def test_no_lasting_fault_reaches_the_export(guarded, action, fault):
    loop = guarded(guard={"action": action, "max_rollbacks": 1})
    seen = Sabotage(loop, range(3, 9), fault)
    state = finish(loop)
    exported = exported_weights(loop)
    assert any(torch.equal(exported, seen.weights[done]) for done in (0, 2))
    expected = {"off": [], "warn": ["collapse"], "stop": ["stop"], "rollback": ["rollback", "stop"]}
    assert [kind for kind in kinds(state) if kind != "nonfinite"] == expected[action]
    assert "validation_success" in state.records[-1]
    assert (state.ending is None) == (action in ("off", "warn"))


@pytest.mark.parametrize("action", ["stop", "rollback"])
def test_more_iterations_undo_a_stop_only_if_the_budget_caused_it(guarded, action):
    seen = Sabotage(loop := guarded(iterations=2, guard={"action": action}), {2}, thousandfold)
    assert kinds(finish(loop)) == ["stop"]
    later = Sabotage(loop := guarded(iterations=3, guard={"action": action}), (), None)
    state = finish(loop)
    if action == "stop":
        assert state.iteration == 2
        assert "a larger budget does not change that" in later.messages[0]
    else:
        assert (kinds(state), state.ending) == (["stop", "rollback"], None)
        assert state.records[2]["learning_rate"] == 2.5e-4
        assert (later.weights[3] - seen.weights[0]).abs().max() < 0.01


def test_a_collapse_that_the_entropy_bonus_caused_costs_the_bonus_and_not_the_rate(guarded):
    def train_until_rollback(number):
        while loop.state.guard.rollbacks < number and not loop.guard.is_budget_spent:
            loop.step()
            loop.guard.review()

    loop = guarded(entropy_coef=10.0, learning_rate=3e-4, minibatch_rows=64, iterations=40)
    train_until_rollback(1)
    ((_, event),) = events_of(loop.state.records)
    assert "to go on with no entropy bonus" in event.text
    assert loop.guard.effective_settings() == loop.settings.model_copy(update={"entropy_coef": 0})
    assert RLState.model_validate_json(loop.state.model_dump_json()).guard == loop.state.guard

    Sabotage(loop, range(41), nan_weights).done = loop.state.iteration
    train_until_rollback(2)
    remedied = loop.guard.effective_settings()
    assert (remedied.entropy_coef, remedied.learning_rate) == (0, 3e-4 / 4)


@pytest.mark.parametrize(
    ("percents", "rolled_back_at"),
    [
        ([80, 65, 80, 65, 80], []),
        ([80, 65, 65, 65, 80], [3]),
        ([80, 65, 72, 65, 80], []),
        ([80, 55, 80, 80, 80], [2]),
    ],
)
def test_a_small_drop_must_last_for_two_validations(guarded, percents, rolled_back_at):
    def validate():
        iteration = loop.state.iteration
        wins = [task < percents[max(iteration - 1, 0)] for task in range(100)]
        by_task = {
            str(task): {"success": won, "reward": won, "valid_format": 1}
            for task, won in enumerate(wins)
        }
        return ValidationResult(iteration=iteration, by_task=by_task)

    loop = guarded(iterations=5, groups=2, validation={"every": 1})
    loop.guard = replace(loop.guard, validate=validate)
    events = events_of(finish(loop).records)
    assert [at for at, event in events if event.kind == "rollback"] == rolled_back_at


def test_one_nan_gradient_is_skipped_and_told_of(guarded):
    loop = guarded(iterations=3)
    seen = Sabotage(loop, {2}, nan_gradient)
    assert kinds(finish(loop)) == ["nonfinite"]
    assert torch.equal(seen.weights[1], seen.weights[2])
    assert seen.weights[3].isfinite().all()


@pytest.mark.parametrize("algorithm", ["sampo", "starpo_ppo"])
def test_a_nan_reward_costs_its_episode_and_nothing_else(guarded, algorithm):
    class Poisoned(FrozenLake):
        def step(self, action):
            step = super().step(action)
            return replace(step, reward=math.nan) if self._rng.random() < 0.03 else step

    rollouts = make_rollouts(Poisoned)
    rollouts.limits = rollouts.limits.model_copy(update={"max_error_share": 1.0})
    loop = guarded(rollouts=rollouts, algorithm=algorithm, iterations=4)
    state = finish(loop)
    assert sum(record["error_share"] for record in state.records) > 0
    assert not any(record["skipped_steps"] for record in state.records)
    assert exported_weights(loop).isfinite().all()


def test_the_guards_memory_survives_restarts(guarded):
    def start(folder):
        loop = guarded(folder, algorithm="starpo_ppo", entropy_floor={"nats": 5})
        return loop, Sabotage(loop, {3, 6}, thousandfold)

    unbroken, _ = start("unbroken")
    expected = finish(unbroken)
    assert kinds(expected) == ["rollback", "rollback"]
    state = RLState()
    while state.iteration < 8:
        loop, seen = start("broken")
        seen.on_log = Crash(1).on_log
        with pytest.raises(KeyboardInterrupt):
            finish(loop)
        state = loop.checkpoints.restore(loop.learner, RLState)
    assert untimed(state) == untimed(expected)
    assert torch.equal(
        *(weights_of(each.learner.critic.logprob_model) for each in (loop, unbroken))
    )


def test_a_guard_that_never_acts_changes_nothing_even_with_noisy_rewards(guarded):
    class Noisy(FrozenLake):
        def step(self, action):
            step = super().step(action)
            return replace(step, reward=step.reward + noise.gauss(0, 1))

        def reset(self, task, seed):
            noise.seed(seed)
            return super().reset(task, seed)

    noise, weights = random.Random(), []
    for action in ("off", "rollback"):
        loop = guarded(action, rollouts=make_rollouts(Noisy), guard={"action": action})
        assert kinds(finish(loop)) == []
        weights.append(weights_of(loop.learner.engine.logprob_model))
    assert torch.equal(*weights)


def test_a_solved_task_ends_the_run_early_and_is_no_collapse(make_loop):
    sizes = {"groups": 8, "learning_rate": 2e-3, "iterations": 80, "stall_iterations": 4}
    state = finish(make_loop(tasks=[lake_task("OO PG OO")], **sizes))
    assert kinds(state) == ["solved"]
    assert state.iteration < 80
    assert state.records[0]["success"] < 0.5 < state.records[-1]["validation_success"]


def test_a_rollback_restores_the_replay_buffer_and_cuts_an_automatic_rate(guarded):
    loop = guarded(algorithm="sampo_plus", learning_rate="auto", iterations=5)
    Sabotage(loop, {3}, nan_weights)
    state = finish(loop)
    (at,) = [at for at, event in events_of(state.records) if event.kind == "rollback"]
    # Iteration 2 was the last good one, and the third began from it as the next one does.
    lost, again = state.records[2], state.records[at]
    assert again["learning_rate"] == pytest.approx(lost["learning_rate"] / 4)
    assert again["replayed_episodes"] == lost["replayed_episodes"] < lost["replay_buffer"]
