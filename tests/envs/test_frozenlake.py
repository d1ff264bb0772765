import random
from collections import Counter

import gymnasium
import pytest

from helpers import lake_task, lake_tasks, make_lake


def test_moves_rewards_and_endings_match_gymnasium():
    rng = random.Random(0)
    for task in lake_tasks(100):
        ours = make_lake()
        picture = ours.reset(task, 0).text.translate(str.maketrans("P_O", "SFH"))
        theirs = gymnasium.make("FrozenLake-v1", desc=picture.split(), is_slippery=False).unwrapped
        theirs.reset(seed=0)
        done = False
        while not done:
            action = rng.randrange(4)
            cell, reward, done, _, _ = theirs.step(action)
            step = ours.step(ours.actions[action])
            assert (step.reward, step.done, step.success) == (reward, done, reward == 1)
            assert step.observation.text.replace("\n", "")[cell] in "PX√"


def test_the_words_view_names_adjacent_holes_and_the_goals_direction():
    seen = make_lake(view="words").reset(lake_task("OP_ _G_ ___"), 0)
    assert seen.text == "Holes: left. The goal is down."
    assert seen.state_key == "OP_\n_G_\n___"
    assert "goal is up and left" in make_lake(view="words").reset(lake_task("G_ _P"), 0).text


def slip(seed):
    env = make_lake(slippery=True)
    env.reset(lake_task("___ _P_ __G"), seed)
    return env.step("left").observation.text


def test_a_slip_goes_ahead_or_to_either_side_and_follows_the_seed():
    outcomes = Counter(map(slip, range(900)))
    assert set(outcomes) == {"___\nP__\n__G", "_P_\n___\n__G", "___\n___\n_PG"}
    assert all(count == pytest.approx(300, abs=45) for count in outcomes.values())
    assert Counter(map(slip, range(900))) == outcomes


def test_maps_have_the_set_share_of_ice_and_a_start_anywhere():
    tasks = lake_tasks(500)
    holes = sum(task.data["lake"].count("O") for task in tasks) / (14 * len(tasks))
    assert holes == pytest.approx(0.2, abs=0.025)
    assert len({tuple(task.data["start"]) for task in tasks}) == 16
