"""Episodes that start from the first turns of another."""

import pickle
from dataclasses import replace

import pytest

from helpers import (
    DESK,
    DESK_TASK,
    LIMITS,
    always,
    lake_task,
    make_lake,
    make_rollouts,
    rollouts_for,
    scripted,
    tagged,
)
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tool_calls import write_calls
from trimtab.envs.frozenlake import FrozenLake
from trimtab.episodes import StopReason, ToolCall
from trimtab.rollout.actors import local_actor
from trimtab.rollout.groups import initial_states
from trimtab.rollout.scheduler import Rollouts
from trimtab.rollout.settings import RewardSettings
from trimtab.rollout.source import FunctionActor

OPEN_LAKE = lake_task("_____ _____ __P__ _____ ____G")
TOLERANT = LIMITS.model_copy(update={"max_error_share": 1.0})


def prefix_of(episode, task, turns, seed=0):
    ((start,),) = initial_states([task], 1, seed)
    return replace(start, turns=episode.turns[:turns])


def test_an_episode_continued_from_any_turn_equals_the_unbroken_one(warm_start):
    rollouts, model = make_rollouts(slippery=True), local_actor(warm_start(), LIMITS, 1.0)
    requests = []
    actor = FunctionActor(lambda batch: requests.extend(batch) or model(batch))
    whole = rollouts.rollout_one(actor, OPEN_LAKE, 0)
    assert len(whole.turns) == 4
    for turns in range(5):
        requests.clear()
        state = pickle.loads(pickle.dumps(prefix_of(whole, OPEN_LAKE, turns)))
        assert rollouts.rollout_from(actor, [state]) == [whole]
        assert len(requests) == 4 - turns
        assert state == prefix_of(whole, OPEN_LAKE, turns)


def test_branches_share_their_prefix_and_differ_after_it(warm_start):
    rollouts, actor = make_rollouts(), local_actor(warm_start(), LIMITS, 1.0)
    start = prefix_of(rollouts.rollout_one(actor, OPEN_LAKE, 0), OPEN_LAKE, 2)
    start.turns = tuple(replace(turn, train=False) for turn in start.turns)
    branches = rollouts.rollout_from(actor, [replace(start, index=index) for index in range(6)])
    assert all(each.turns[:2] == start.turns and each.turns[2].train for each in branches)
    assert len({each.turns[2].reply for each in branches}) > 1


def test_tool_calls_are_replayed_in_a_worker():
    rollouts = rollouts_for(DESK, PromptSettings(format="tools"))
    name = rollouts.prompts.tools[0]["function"]["name"]
    replies = ["Which order?", write_calls("", [ToolCall(name, {"order": "A1"})]), "<tool_call>"]
    whole = rollouts.rollout_one(scripted(*replies, "Done."), DESK_TASK, 0)
    assert len(whole.turns) == 4
    assert rollouts.rollout_from(scripted("Done."), [prefix_of(whole, DESK_TASK, 3)]) == [whole]


def test_a_prefix_counts_against_the_action_limit_and_its_rewards_are_weighted_once():
    task = lake_task("P__G")
    prompt, actor = PromptSettings(actions_per_turn=2), always(tagged("right || right"))
    for max_actions, total_reward in ((2, 0), (3, 5)):
        limits = LIMITS.model_copy(update={"max_actions": max_actions})
        rewards = {"env": RewardSettings(weight=5)}
        rollouts = Rollouts(make_lake, prompt, limits, rewards=rewards)
        whole = rollouts.rollout_one(actor, task, 0)
        assert whole.total_reward == total_reward
        states = [prefix_of(whole, task, turns) for turns in (1, 2)]
        assert rollouts.rollout_from(actor, states) == [whole, whole]


class EndsAtOnce(FrozenLake):
    def step(self, action):
        return replace(super().step(action), done=True)


@pytest.mark.parametrize(
    ("kind", "seed", "message"),
    [
        (FrozenLake, 1, "reached another prompt or state at turn"),
        (EndsAtOnce, 0, "has 4 turns, but its replay ended after 1 (done)"),
    ],
)
def test_a_replay_that_goes_another_way_is_an_error(kind, seed, message):
    actor = always(tagged("up"))
    whole = make_rollouts(slippery=True).rollout_one(actor, OPEN_LAKE, 0)
    rollouts = make_rollouts(kind, limits=TOLERANT, slippery=True)
    (episode,) = rollouts.rollout_from(actor, [prefix_of(whole, OPEN_LAKE, 4, seed)])
    assert episode.stop_reason is StopReason.ERROR
    assert message in episode.error
