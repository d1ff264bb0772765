"""A short run on FrozenLake, from the library's own parts: no download and no MLOps library."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from trimtab.chat.settings import PromptSettings
from trimtab.envs.contract import Step
from trimtab.envs.frozenlake import FrozenLake, FrozenLakeSettings
from trimtab.episodes import Task, episodes_of, turns_of
from trimtab.inference.local import CopySampler, local_sampler
from trimtab.models import scratch
from trimtab.models.policy import Policy
from trimtab.models.settings import Architecture, ComputeSettings
from trimtab.models.weights import export, is_sharded
from trimtab.rollout.actors import ExpertActor
from trimtab.rollout.scheduler import Rollouts
from trimtab.rollout.settings import RolloutSettings, WorkerSettings
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engines.base import make_engine
from trimtab.training.learner import Learner
from trimtab.training.rl import RLTrainer
from trimtab.training.settings import CheckpointSettings, RLSettings, SFTSettings
from trimtab.training.sft import train_sft
from trimtab.training.state import RLState
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks

PROMPT = PromptSettings(history=0, system="Lake")
LIMITS = RolloutSettings(max_turns=6, max_reply_tokens=8)
LAKE = FrozenLakeSettings(name="frozenlake")
RL = {
    "learning_rate": 5e-4,
    "groups": 16,
    "group_size": 4,
    "minibatch_rows": 96,
    "loss": {"clip_low": 0.03, "clip_high": 0.04},
    "validation": {"every": 1000, "temperature": 0.5},
}
VALIDATION_TASKS = 256


class SlowLake(FrozenLake):
    in_process = False

    def step(self, action: str) -> Step:
        time.sleep(0.2)
        return super().step(action)


@dataclass(frozen=True)
class LakeRun:
    folder: Path
    compute: ComputeSettings
    ranks: Ranks = SINGLE_PROCESS

    def clone(self) -> None:
        """Writes a warm start, from the expert's way across 400 lakes."""
        tokenizer = scratch.build_tokenizer("Lake left down right up")
        model = scratch.build_model(Architecture(layers=2, width=64), tokenizer, 0)
        policy, rollouts = Policy.of(model, tokenizer, PROMPT, self.compute), self._rollouts()
        policy.logprob_model.ranks = self.ranks
        expert = ExpertActor(policy.chat_tokenizer, rollouts.prompts.format, LIMITS)
        demos = episodes_of(rollouts.rollout(expert, _tasks()[-400:], 1, 0))
        settings = SFTSettings(learning_rate=2e-3, epochs=5, batch_rows=32)
        engine = make_engine(policy.logprob_model, settings, self.compute)
        rows = list(map(policy.chat_tokenizer.row, turns_of(demos)))
        train_sft(engine, rows, settings, 0, self._checkpoints("sft"))
        export(policy, self.folder / "start")
        engine.close()

    def reinforce(self, seed: int, env: Callable[..., FrozenLake], **changes: Any) -> RLState:
        settings, policy, tasks = RLSettings(**RL | changes), self._load(), _tasks()
        policy.logprob_model.ranks = self.ranks
        learner = Learner(
            make_engine(policy.logprob_model, settings, self.compute), self._load().logprob_model
        )
        needs_copy = settings.max_staleness or is_sharded(policy.model)
        RLTrainer(
            settings=settings,
            seed=seed,
            limits=LIMITS,
            source=self._rollouts(env),
            state=(state := RLState()),
            train_tasks=tasks[VALIDATION_TASKS:],
            validation_tasks=tasks[:VALIDATION_TASKS],
            chat_tokenizer=policy.chat_tokenizer,
            sampler=CopySampler(policy, self._load()) if needs_copy else local_sampler(policy),
            learner=learner,
            checkpoints=self._checkpoints(f"rl-{seed}-{settings.max_staleness}"),
            export=partial(export, policy),
        ).train()
        learner.close()
        return state

    def _load(self) -> Policy:
        return Policy.load(self.folder / "start", PROMPT, self.compute)

    def _checkpoints(self, name: str) -> Checkpoints:
        return Checkpoints(self.folder / name, CheckpointSettings(), self.ranks)

    def _rollouts(self, env: Callable[..., FrozenLake] = FrozenLake) -> Rollouts:
        workers = WorkerSettings(calls=256)  # Every episode may wait at once.
        return Rollouts(partial(env, LAKE), PROMPT, LIMITS, workers, ranks=self.ranks)


def validations(state: RLState) -> tuple[float, float]:
    """The success of the warm start and of the last policy."""
    return state.records[0]["validation_success"], state.records[-1]["validation_success"]


def _tasks() -> list[Task]:
    distinct = {task.id: task for task in islice(FrozenLake(LAKE).tasks(), 4000)}
    return list(distinct.values())
