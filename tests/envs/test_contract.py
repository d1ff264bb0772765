"""Tests the properties that all grid environments share."""

import json
import random
from itertools import islice

import pytest

from trimtab.envs.registry import EnvFactory
from trimtab.episodes import Task


@pytest.fixture(
    params=[
        {"name": "frozenlake"},
        {"name": "frozenlake", "view": "words", "size": 6},
        {"name": "sokoban"},
        {"name": "sokoban", "size": 8, "boxes": 2, "search_depth": 10, "symbols": "W.GBCA@"},
    ],
    ids=str,
)
def make(request):
    return EnvFactory(request.param)


def first_tasks(make):
    return list(islice(make().tasks(), 20))


def test_tasks_are_fixed_and_survive_json(make):
    stored = [Task(task.id, json.loads(json.dumps(task.data))) for task in first_tasks(make)]
    assert stored == first_tasks(make)


def test_the_expert_wins_every_task(make):
    for task in first_tasks(make):
        env = make()
        env.reset(task, 0)
        while not (step := env.step(env.expert_action())).done:
            pass
        assert step.success


def test_the_same_seed_and_actions_give_the_same_outcome(make):
    def play(task):
        env, rng = make(), random.Random(0)
        return [env.reset(task, 7), *(env.step(rng.choice(env.actions)) for _ in range(3))]

    assert all(play(task) == play(task) for task in first_tasks(make))


@pytest.mark.parametrize("nonsense", ["", "jump", "upward", "\x00√"])
def test_an_invalid_action_changes_nothing(make, nonsense):
    env = make()
    before = env.reset(first_tasks(make)[0], 0)
    step = env.step(nonsense)
    assert (step.observation, step.done) == (before, False)
