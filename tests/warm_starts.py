"""Fixtures for a small cloned policy, and for RL loops that start from it."""

from functools import partial

import pytest

from helpers import LIMITS, lake_tasks, make_policy, make_rollouts
from trimtab.chat.formats import TagFormat
from trimtab.chat.grammar import Grammars
from trimtab.episodes import turns_of
from trimtab.inference.local import CopySampler, local_sampler
from trimtab.models.critic import Critic
from trimtab.models.weights import export
from trimtab.rollout.actors import ExpertActor, local_actor
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engines.base import make_engine
from trimtab.training.learner import Learner
from trimtab.training.rl import RLTrainer
from trimtab.training.settings import CheckpointSettings, RLSettings, SFTSettings
from trimtab.training.sft import train_sft
from trimtab.training.state import RLState

EVERY_TIME = CheckpointSettings(time_share=1)


@pytest.fixture(scope="session")
def demo_rows():
    policy = make_policy()
    actor = local_actor(policy, LIMITS, 5.0, Grammars(policy.chat_tokenizer, TagFormat(), 0))
    groups = make_rollouts().rollout(actor, lake_tasks(16), 2, 0)
    return [
        policy.chat_tokenizer.row(turn) for group in groups for turn in turns_of(group.episodes)
    ]


@pytest.fixture(scope="session")
def warm_start(demo_rows, tmp_path_factory):
    """Makes copies of a policy that knows the format and moves at random."""
    policy = make_policy()
    settings = SFTSettings(engine="torch", learning_rate=1e-2, epochs=12)
    checkpoints = Checkpoints(tmp_path_factory.mktemp("sft"), CheckpointSettings())
    train_sft(make_engine(policy.logprob_model, settings), demo_rows, settings, 0, checkpoints)

    def copy(**compute):
        another = make_policy(**compute)
        another.model.load_state_dict(policy.model.state_dict())
        return another

    return copy


@pytest.fixture
def make_loop(warm_start, tmp_path):
    def make(folder="run", tasks=None, rollouts=None, compute=None, **changes):
        defaults = {"engine": "torch", "iterations": 3, "learning_rate": 1e-3, "groups": 4}
        settings = RLSettings(**defaults | {"group_size": 4, "minibatch_rows": 16} | changes)
        policy, tasks = warm_start(**compute or {}), tasks or lake_tasks(10)
        is_ahead = settings.max_staleness
        critic = (
            make_engine(Critic(warm_start().logprob_model), settings)
            if settings.has_critic
            else None
        )
        learner = Learner(
            make_engine(policy.logprob_model, settings), warm_start().logprob_model, critic
        )
        checkpoints, source = (
            Checkpoints(tmp_path / folder, EVERY_TIME),
            rollouts or make_rollouts(),
        )
        expert = ExpertActor(policy.chat_tokenizer, source.prompts.format, source.limits)
        return RLTrainer(
            settings=settings,
            seed=0,
            limits=source.limits,
            source=source,
            train_tasks=tasks,
            validation_tasks=tasks,
            chat_tokenizer=policy.chat_tokenizer,
            sampler=CopySampler(policy, warm_start()) if is_ahead else local_sampler(policy),
            learner=learner,
            checkpoints=checkpoints,
            state=checkpoints.restore(learner, RLState),
            export=partial(export, policy),
            expert=expert if settings.replay.expert else None,
        )

    return make
