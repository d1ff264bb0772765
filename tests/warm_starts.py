"""Fixtures for a small cloned policy, and for RL loops that start from it."""

from functools import partial

import pytest

from helpers import LIMITS, lake_tasks, make_policy, make_rollouts
from trimtab.episodes import turns_of
from trimtab.policy.critic import Critic
from trimtab.policy.formats import TagFormat
from trimtab.policy.grammar import Grammars
from trimtab.policy.weights import export
from trimtab.rollout.copy_sampler import CopySampler
from trimtab.rollout.local import local_actor, local_sampler
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engine import make_engine
from trimtab.training.learner import Learner
from trimtab.training.rl import RlLoop
from trimtab.training.settings import CheckpointSettings, RlSettings, SftSettings
from trimtab.training.sft import clone_behaviour

EVERY_TIME = CheckpointSettings(time_share=1)


@pytest.fixture(scope="session")
def demo_rows():
    policy = make_policy()
    actor = local_actor(policy, LIMITS, 5.0, Grammars(policy.codec, TagFormat(), 0))
    groups = make_rollouts().play(actor, lake_tasks(16), 2, 0)
    return [policy.codec.row(turn) for group in groups for turn in turns_of(group.episodes)]


@pytest.fixture(scope="session")
def warm_start(demo_rows, tmp_path_factory):
    """Makes copies of a policy that knows the format and moves at random."""
    policy = make_policy()
    settings = SftSettings(engine="torch", learning_rate=1e-2, epochs=12)
    checkpoints = Checkpoints(tmp_path_factory.mktemp("sft"), CheckpointSettings())
    clone_behaviour(make_engine(policy.scorer, settings), demo_rows, settings, 0, checkpoints)

    def copy(**compute):
        another = make_policy(**compute)
        another.model.load_state_dict(policy.model.state_dict())
        return another

    return copy


@pytest.fixture
def make_loop(warm_start, tmp_path):
    def make(folder="run", tasks=None, rollouts=None, compute=None, **changes):
        defaults = {"engine": "torch", "iterations": 3, "learning_rate": 1e-3, "groups": 4}
        settings = RlSettings(**defaults | {"group_size": 4, "minibatch_rows": 16} | changes)
        policy, tasks = warm_start(**compute or {}), tasks or lake_tasks(10)
        is_ahead = settings.max_staleness
        critic = make_engine(Critic(warm_start().scorer), settings) if settings.has_critic else None
        return RlLoop(
            settings=settings,
            seed=0,
            rollouts=rollouts or make_rollouts(),
            train_tasks=tasks,
            validation_tasks=tasks,
            codec=policy.codec,
            sampler=CopySampler(policy, warm_start()) if is_ahead else local_sampler(policy),
            learner=Learner(make_engine(policy.scorer, settings), warm_start().scorer, critic),
            checkpoints=Checkpoints(tmp_path / folder, EVERY_TIME),
            export=partial(export, policy),
        )

    return make
