from dataclasses import replace

import numpy as np
import pytest

from helpers import LIMITS, always, lake_task, lake_tasks, make_policy, make_rollouts, tagged
from trimtab.chat.formats import TagFormat
from trimtab.chat.settings import PromptSettings
from trimtab.datasets.demonstrations import collect_demonstrations
from trimtab.envs.frozenlake import FrozenLake
from trimtab.episodes import StopReason, turns_of
from trimtab.errors import DataError, SettingsError, TrimtabError
from trimtab.rollout.actors import ExpertActor, local_actor
from trimtab.rollout.settings import CollectSettings
from trimtab.rollout.source import FunctionActor


@pytest.mark.parametrize(
    ("reply", "valid", "success"),
    [
        (tagged("RIGHT"), True, True),
        ("<action>right</action>", False, True),
        (tagged("go right"), False, True),
        (tagged("jump"), False, False),
    ],
)
def test_an_invalid_reply_still_acts_if_it_can(reply, valid, success):
    episode = make_rollouts().rollout_one(always(reply), lake_task("PG"), 0)
    assert (episode.turns[0].valid, episode.success) == (valid, success)
    assert episode.stop_reason is (StopReason.DONE if success else StopReason.TURN_LIMIT)


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (tagged("right"), ""),
        ("right", "The tags are wrong: expected <think></think><action></action>, found none."),
        (f"So {tagged('right')}", "The reply has text outside its tags."),
        (tagged("jump"), "The action is not admissible: 'jump'."),
    ],
)
def test_a_turn_says_why_it_is_invalid(reply, reason):
    episode = make_rollouts().rollout_one(always(reply), lake_task("PG"), 0)
    assert episode.turns[0].invalid_reason == reason


def episode_with_step(**fields):
    class Odd(FrozenLake):
        def step(self, action):
            return replace(super().step(action), **fields)

    rollouts = make_rollouts(Odd, limits=LIMITS.model_copy(update={"max_error_share": 1}))
    return rollouts.rollout_one(always(tagged("right")), lake_task("PG"), 0)


@pytest.mark.parametrize("name", ["success", "done", "void", "score"])
def test_a_steps_flags_and_score_are_checked_as_its_rewards_are(name):
    numbers = [] if name == "score" else [0.5, -1, np.array([True, True])]
    for value in ["False", "", "0", np.str_("1"), float("nan"), [False], *numbers]:
        episode = episode_with_step(**{name: value})
        assert f"`{name}` is" in episode.error
        assert not episode.success


def test_flags_may_be_of_any_numeric_type():
    values = [np.True_, 1, 1.0, np.False_, 0, None]
    assert [episode_with_step(success=each).success for each in values] == [True] * 3 + [False] * 3


def test_every_cut_has_its_reason_and_no_prompt_is_shortened():
    limits = LIMITS.model_copy(update={"max_prompt_tokens": 40, "max_reply_tokens": 2})
    policy = make_policy()
    rollouts = make_rollouts(prompt=PromptSettings(history="all", system="Lake"), limits=limits)
    episode = rollouts.rollout_one(local_actor(policy, limits, 1.0), lake_task("P______G"), 0)
    assert episode.stop_reason is StopReason.PROMPT_LIMIT
    assert {turn.stop_reason for turn in episode.turns} == {StopReason.REPLY_LIMIT}
    for turn in episode.turns:
        assert turn.tokens.prompt == policy.chat_tokenizer.encode_prompt(turn.messages)


def test_limits_beyond_the_models_context_are_refused():
    with pytest.raises(SettingsError, match="8192 tokens at most"):
        local_actor(make_policy(), LIMITS.model_copy(update={"max_prompt_tokens": 9000}), 1.0)


def test_the_episodes_of_a_group_share_an_environment_seed_and_groups_do_not():
    rollouts, task = make_rollouts(slippery=True), lake_task("_____ _____ __P__ _____ ____G")
    paths = [
        {tuple(turn.observation for turn in episode.turns) for episode in group.episodes}
        for seed in range(3)
        for group in rollouts.rollout(always(tagged("up")), [task, task], 4, seed)
    ]
    assert all(len(own) == 1 for own in paths)
    assert len(set.union(*paths)) > 3


class Cracking(FrozenLake):
    def step(self, action):
        if self._player == (0, 1):
            raise RuntimeError("the ice cracked")
        return super().step(action)


class NanReward(FrozenLake):
    def step(self, action):
        cracked = self._player == (0, 1)
        step = super().step(action)
        return replace(step, reward={"bonus": float("nan")}) if cracked else step


@pytest.mark.parametrize(("kind", "error"), [(Cracking, "ice cracked"), (NanReward, "is nan")])
def test_an_environments_error_stays_in_its_episode_until_there_are_too_many(kind, error):
    rollouts, actor = make_rollouts(kind), always(tagged("right"))
    *sound, broken = rollouts.rollout(actor, [lake_task("PG")] * 9 + [lake_task("P_G")], 2, 0)
    assert all(group.returns == [1, 1] for group in sound)
    assert broken.episodes == ()
    assert [episode.stop_reason for episode in broken.errors] == [StopReason.ERROR] * 2
    with pytest.raises(TrimtabError, match=f"1 of 4 episodes.*{error}"):
        rollouts.rollout(actor, [lake_task("PG"), lake_task("P_G")], 2, 0)


def collect(actor, tasks, **settings):
    return collect_demonstrations(make_rollouts(), actor, tasks, CollectSettings(**settings), 0)


def test_collection_accounts_for_every_episode():
    tasks = [lake_task("P_G"), lake_task("PO _G")]
    found = collect(always(tagged("right")), tasks, attempts=3)
    assert [episode.task_id for episode in found.kept] == [tasks[0].id]
    assert found.rejected == {"duplicate": 2, "failed": 3}


def test_only_the_valid_turns_of_a_kept_episode_are_trained_on():
    @FunctionActor
    def sloppy_at_first(requests):
        is_first = requests[0].messages[-1]["content"] == "P_G"
        return always("right" if is_first else tagged("right"))(requests)

    (episode,) = collect(sloppy_at_first, [lake_task("P_G")], attempts=1).kept
    assert [turn.train for turn in episode.turns] == [False, True]


def test_the_expert_gives_valid_wins_with_ids():
    expert = ExpertActor(make_policy().chat_tokenizer, TagFormat(), LIMITS)
    found = collect(expert, lake_tasks(20), attempts=1)
    assert len(found.kept) + found.rejected["failed"] == 20 > 2 * found.rejected["failed"]
    assert all(turn.valid and turn.tokens for turn in turns_of(found.kept))


@pytest.mark.parametrize(
    ("reply", "settings", "advice"),
    [
        ("right", {}, "4 bad_format.*collect.constrained"),
        (tagged("left"), {}, "4 failed.*collect.attempts"),
        (tagged("right"), {"min_score": 2}, "4 low_score.*collect.min_score"),
    ],
)
def test_keeping_nothing_says_what_to_change(reply, settings, advice):
    with pytest.raises(DataError, match=advice):
        collect(always(reply), [lake_task("PG")], **settings)
