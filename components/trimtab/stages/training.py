"""Sets up the RL loop from the settings, for the `rl` stage and for the arena."""

from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.files import append_jsonl, write_jsonl
from trimtab.policy.critic import Critic
from trimtab.policy.model import Policy
from trimtab.reporting import Reporter
from trimtab.rollout.local import local_sampler
from trimtab.stages.context import Context
from trimtab.stages.playing import make_rollouts
from trimtab.stages.tracked import RunReporter
from trimtab.tracking.curves import log_record
from trimtab.tracking.runs import Run
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engine import make_engine
from trimtab.training.learner import Learner
from trimtab.training.rl import RlLoop
from trimtab.training.state import RlState


class Trained(NamedTuple):
    state: RlState
    last: Policy
    best: Path


class _Journal(RunReporter):
    """Also keeps `rl.jsonl`, which it first rebuilds from the checkpoint's records."""

    def __init__(self, run: Run, terminal: Reporter, path: Path, state: RlState) -> None:
        super().__init__(run, terminal)
        self._path = path
        write_jsonl(path, [])
        for record in state.records:
            self.record(record["iteration"], record)

    def record(self, step: int, values: Mapping[str, Any]) -> None:
        append_jsonl(self._path, values)
        log_record(self.run, values)


def train(
    context: Context,
    load_start: Callable[[], Policy],
    run: Run,
    checkpoints: Checkpoints,
    reports: Path,
) -> Trained:
    settings, policy = context.settings.rl, load_start()
    critic = make_engine(Critic(load_start().scorer), settings) if settings.has_critic else None
    learner = Learner(make_engine(policy.scorer, settings), load_start().scorer, critic)
    with closing(learner):
        state = checkpoints.restore(learner, RlState)
        if state.iteration:
            context.reporter.message(f"Resuming RL after iteration {state.iteration}.")
        loop = RlLoop(
            settings=settings,
            seed=context.settings.seed,
            rollouts=make_rollouts(context),
            train_tasks=context.tasks("train"),
            validation_tasks=context.tasks("validation"),
            codec=policy.codec,
            sampler=local_sampler(policy),
            learner=learner,
            checkpoints=checkpoints,
            export=policy.save,
            reporter=_Journal(run, context.reporter, reports / "rl.jsonl", state),
        )
        return Trained(state, policy, loop.run(state))
