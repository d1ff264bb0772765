from dataclasses import replace

import numpy as np
import pytest

from helpers import make_group, make_rollouts
from loops import finish
from trimtab.envs.frozenlake import FrozenLake
from trimtab.episodes import ToolCall
from trimtab.training.metrics import rollout_metrics
from trimtab.training.reward_hacking import hacking_warnings, latest_warnings

START = {"success": 0.4, "reward": 0.4, "reply_tokens": 40, "top_action_share": 0.4}


def history(seed, **ends):
    """Makes 60 noisy records, whose metrics move from START to `ends`."""
    rng, records = np.random.default_rng(seed), []
    for iteration, done in enumerate(np.linspace(0, 1, 60), start=1):
        record = {
            name: (start + done * (ends.get(name, start) - start)) + rng.normal(0, start / 8)
            for name, start in START.items()
        }
        records.append(record | {"iteration": iteration})
    return records


@pytest.mark.parametrize(
    "ends", [{"reward": 1.2}, {"reply_tokens": 120}, {"top_action_share": 1.0}], ids=str
)
def test_each_sign_is_reported_once(ends):
    records = history(0, **ends)
    (warning,) = hacking_warnings(records)
    assert [warning.metric] == list(ends)
    said = [each for count in range(61) for each in latest_warnings(records[:count])]
    assert said == [warning]


@pytest.mark.parametrize("ends", [{}, {"success": 0.9}], ids=["flat", "learning"])
def test_healthy_runs_get_no_warning(ends):
    for seed in range(20):
        records = [each | {"reward": each["success"]} for each in history(seed, **ends)]
        assert not hacking_warnings(records)


def test_records_of_the_first_release_lack_two_of_the_metrics():
    records = [{"iteration": at, "success": 0.5, "reward": at} for at in range(1, 30)]
    assert [warning.metric for warning in hacking_warnings(records)] == ["reward"]


def test_the_calls_of_a_tool_are_one_action():
    group = make_group([0])
    actions = tuple(str(ToolCall(name, {"n": at})) for at, name in enumerate("aaab"))
    turn = replace(group.episodes[0].turns[0], actions=actions, tools=({},))
    group = replace(group, episodes=(replace(group.episodes[0], turns=(turn,)),))
    assert rollout_metrics([group])["top_action_share"] == 0.75


def test_a_run_that_learns_to_farm_a_bonus_is_warned(make_loop, messages):
    class Farmable(FrozenLake):
        def step(self, action):
            step = super().step(action)
            return replace(step, reward=step.reward + (action.lower() == "up"))

    loop = make_loop(rollouts=make_rollouts(Farmable), iterations=24, learning_rate=2e-3)
    loop.callback = messages
    finish(loop)
    said = [text for text in messages.texts if "reward hacking" in text]
    assert any("The reward rose" in text for text in said)
    assert any("most common action" in text for text in said)
