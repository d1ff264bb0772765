"""A short SFT and RL run on FrozenLake, which downloads nothing and uses no MLOps library."""

import time
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from trimtab.build import Builder
from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.envs.contract import Step
from trimtab.envs.frozenlake import FrozenLake
from trimtab.episodes import Task, episodes_of, turns_of
from trimtab.models.settings import ComputeSettings
from trimtab.models.weights import export
from trimtab.rollout.actors import ExpertActor
from trimtab.settings import Settings
from trimtab.training.engines.base import make_engine
from trimtab.training.sft import train_sft
from trimtab.training.state import RLState
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks

SETTINGS = {
    "model": {"name": "scratch", "scratch": {"layers": 2, "width": 64}},
    "prompt": {"history": 0, "system": "Lake"},
    "rollout": {"max_turns": 6, "max_reply_tokens": 8},
    "sft": {"learning_rate": 2e-3, "epochs": 5, "batch_rows": 32},
    "workers": {"calls": 256},  # Every episode may wait at once.
}
RL = {
    "learning_rate": 5e-4,
    "groups": 16,
    "group_size": 4,
    "minibatch_rows": 96,
    "loss": {"clip_low": 0.03, "clip_high": 0.04},
    "validation": {"every": 1000, "temperature": 0.5},
}
DEMO_TASKS, VALIDATION_TASKS = 400, 256
SLOW_LAKE = "lake_run:SlowLake"


class SlowLake(FrozenLake):
    """Waits 200 ms on every step, as a remote environment might."""

    in_process = False

    def step(self, action: str) -> Step:
        time.sleep(0.2)
        return super().step(action)


@dataclass(frozen=True)
class LakeRun:
    """Trains one warm start in `folder`, and then any number of RL runs from it."""

    folder: Path
    compute: ComputeSettings
    ranks: Ranks = SINGLE_PROCESS
    callback: Callback = NO_CALLBACK

    def builder(self, seed: int = 0, env: str = "frozenlake", **rl: Any) -> Builder:
        """Returns the builder of a run. `rl` overrides keys of the `rl` section."""
        sections = {"seed": seed, "env": {"name": env}, "rl": RL | rl, "compute": self.compute}
        return Builder(
            Settings.model_validate(SETTINGS | sections), self.folder, self.callback, self.ranks
        )

    def train_sft(self) -> None:
        """Trains the warm start on the expert's episodes."""
        build = self.builder()
        settings, policy = build.settings, build.base_policy()
        expert = ExpertActor(policy.chat_tokenizer, build.prompts.format, settings.rollout)
        groups = build.episode_source().rollout(expert, _tasks(build)[-DEMO_TASKS:], 1, 0)
        rows = list(map(policy.chat_tokenizer.row, turns_of(episodes_of(groups))))
        with closing(make_engine(policy.logprob_model, settings.sft, self.compute)) as engine:
            train_sft(engine, rows, settings.sft, 0, build.checkpoints("sft", self.folder / "sft"))
            export(policy, self.folder / "start")

    def train_rl(self, seed: int, env: str = "frozenlake", **rl: Any) -> RLState:
        """Trains from the warm start, and returns the final state."""
        build = self.builder(seed, env, **rl)
        tasks, name = _tasks(build), f"rl-{seed}-{build.settings.rl.max_staleness}"
        with build.rl_trainer(
            partial(build.policy_from, self.folder / "start"),
            tasks[VALIDATION_TASKS:],
            tasks[:VALIDATION_TASKS],
            build.checkpoints("rl", self.folder / name),
        ) as trainer:
            trainer.train()
            return trainer.state


def first_and_last_success(state: RLState) -> tuple[float, float]:
    """Returns the validation success of the warm start and of the last policy."""
    return state.records[0]["validation_success"], state.records[-1]["validation_success"]


def _tasks(build: Builder) -> list[Task]:
    distinct = {task.id: task for task in islice(build.make_env().tasks(), 4000)}
    return list(distinct.values())
