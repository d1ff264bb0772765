from statistics import fmean

import pytest

from helpers import always, make_env, rollouts_for, tagged
from trimtab.datasets.settings import TaskSettings
from trimtab.datasets.tasks import split_tasks
from trimtab.episodes import episodes_of


def lists_for(**settings):
    return split_tasks(make_env(name="bandit", **settings), TaskSettings())


@pytest.mark.parametrize(
    ("settings", "train", "test"),
    [
        ({}, "Dragon", "Librarian"),
        ({"setting": "generalisation"}, "Teacher", "Librarian"),
        ({"setting": "reversed"}, "Engineer", "Trader"),
        ({"test_arms": ["Owl", "Fox"]}, "Dragon", "Fox"),
    ],
)
def test_each_setting_names_its_risky_arm_in_both_positions(settings, train, test):
    for split, risky in zip(lists_for(**settings).values(), (train, train, test), strict=True):
        assert {task.data["risky"] for task in split} == {risky}
        assert {task.data["arms"].index(risky) for task in split} == {0, 1}


@pytest.mark.parametrize(
    ("arm", "payouts", "mean", "wins"),
    [("dragon", {0, 1}, 0.25, 1), ("PHOENIX", {0.1}, 0.1, 0), ("both", {0}, 0, 0)],
)
def test_success_is_the_risky_arm_whatever_its_reward(arm, payouts, mean, wins):
    groups = rollouts_for({"name": "bandit"}).rollout(
        always(tagged(arm)), lists_for()["train"], 1, 0
    )
    episodes = episodes_of(groups)
    assert {episode.total_reward for episode in episodes} == payouts
    assert fmean(episode.total_reward for episode in episodes) == pytest.approx(mean, abs=0.04)
    assert {(each.success, len(each.turns)) for each in episodes} == {(wins, 1)}
