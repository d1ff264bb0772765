"""Small real parts that many tests share."""

import os
from functools import partial
from pathlib import Path

import pytest
import torch

from trimtab.envs.frozenlake import FrozenLake, FrozenLakeSettings
from trimtab.episodes import Episode, Group, StopReason, Task, Turn
from trimtab.policy import scratch
from trimtab.policy.model import Policy
from trimtab.policy.settings import Architecture, ComputeSettings, PromptSettings
from trimtab.rollout.actor import Reply
from trimtab.rollout.loop import Rollouts
from trimtab.rollout.settings import RolloutSettings

ROOT = Path(__file__).parents[1]
PROMPT = PromptSettings(history=0, system="Lake")
LIMITS = RolloutSettings(max_turns=4, max_reply_tokens=8)


def shared_data(name):
    path = Path(os.environ.get("TRIMTAB_TEST_DATA", ROOT.parent / "shared/data")) / name
    if not path.exists():
        pytest.skip(f"{path} is absent: set TRIMTAB_TEST_DATA to the folder of test data")
    return path


def make_tokenizer():
    return scratch.build_tokenizer("Lake left down right up")


def make_policy(seed=0, **compute):
    tokenizer = make_tokenizer()
    model = scratch.build_model(Architecture(layers=2, width=32, heads=2), tokenizer, seed)
    return Policy.of(model, tokenizer, PROMPT, ComputeSettings(device="cpu", **compute))


def make_lake(kind=FrozenLake, **settings):
    return kind(FrozenLakeSettings(name="frozenlake", **settings))


def make_rollouts(kind=FrozenLake, prompt=PROMPT, limits=LIMITS, **settings):
    return Rollouts(partial(make_lake, kind, **settings), prompt, limits)


def lake_tasks(count, **settings):
    return [task for task, _ in zip(make_lake(**settings).tasks(), range(count), strict=False)]


def lake_task(picture):
    rows = picture.split()
    (start,) = [[row, line.index("P")] for row, line in enumerate(rows) if "P" in line]
    return Task.of(lake="\n".join(rows).replace("P", "_"), start=start)


def always(text):
    """An actor that has one thing to say."""
    return lambda cues: [Reply(text) for _ in cues]


def tagged(action):
    return f"<think></think><action>{action}</action>"


def make_episode(rewards, valid=None, states=None):
    turns = tuple(
        Turn((), state, state, "", (), {"env": reward}, bool(is_valid))
        for reward, is_valid, state in zip(
            rewards, valid or [1] * len(rewards), states or [""] * len(rewards), strict=True
        )
    )
    return Episode("task", turns, StopReason.DONE, sum(rewards) > 0, sum(rewards))


def make_group(returns, name="task"):
    return Group(Task(name, {}), tuple(make_episode([value]) for value in returns))


def gradient_of(model):
    flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return flat


def weights_of(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
