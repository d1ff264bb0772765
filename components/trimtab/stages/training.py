"""Sets up the RL loop from the settings, for the `rl` stage and for the arena."""

from collections.abc import Callable, Mapping
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.files import append_jsonl, write_jsonl
from trimtab.policy.adapters import WithoutAdapters
from trimtab.policy.critic import Critic
from trimtab.policy.model import Policy
from trimtab.policy.weights import export
from trimtab.reporting import SILENT
from trimtab.stability.events import events_of
from trimtab.stages.context import Context
from trimtab.stages.models import make_trainable
from trimtab.stages.playing import make_rollouts
from trimtab.stages.sampling import Sampling
from trimtab.stages.tracked import RunReporter
from trimtab.tracking.curves import log_record
from trimtab.tracking.runs import Run
from trimtab.tracking.webhook import announce
from trimtab.training.checkpoints import Checkpoints
from trimtab.training.engine import make_engine
from trimtab.training.learner import Learner
from trimtab.training.rl import RlLoop
from trimtab.training.state import RlState


class Trained(NamedTuple):
    state: RlState
    best: Path
    last: Path
    """Of a run that `keeps_last`."""


class _Journal(RunReporter):
    """Also keeps `rl.jsonl`, which it first rebuilds from the checkpoint's records."""

    def __init__(self, run: Run, context: Context, reports: Path, state: RlState) -> None:
        super().__init__(run, context)
        self._path, self._model = reports / "rl.jsonl", context.settings.registry.name
        self._is_arena = reports != context.workspace.reports
        write_jsonl(self._path, earlier := state.records[: state.reviewed])
        for record in earlier:
            log_record(run, record)

    def record(self, step: int, values: Mapping[str, Any]) -> None:
        append_jsonl(self._path, values)
        log_record(self.run, values)
        for at, event in () if self._is_arena else events_of([values]):
            text = f"Iteration {at}: {event.text}"
            announce("guard", self._model, text, kind=event.kind, iteration=at)


def train(
    context: Context,
    load_start: Callable[[], Policy],
    sampling: Sampling,
    run: Run | None,
    checkpoints: Checkpoints,
    reports: Path,
    keeps_last: bool = False,
) -> Trained:
    settings = context.settings.rl
    policy = make_trainable(context, load_start(), settings.lora)
    with closing(_make_learner(context, policy, load_start)) as learner:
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
            sampler=sampling.following(policy, load_start),
            learner=learner,
            checkpoints=checkpoints,
            export=partial(export, policy),
            reporter=_Journal(run, context, reports, state) if run else SILENT,
        )
        best = loop.run(state)
        if keeps_last and state.best.iteration != state.iteration:
            export(policy, checkpoints.folder / "last")
            return Trained(state, best, checkpoints.folder / "last")
        return Trained(state, best, best)


def _make_learner(context: Context, policy: Policy, load_start: Callable[[], Policy]) -> Learner:
    settings, compute = context.settings.rl, context.settings.compute
    critic = None
    if settings.has_critic:
        body = make_trainable(context, load_start(), settings.lora).scorer
        critic = make_engine(Critic(body), settings, compute)
    engine = make_engine(policy.scorer, settings, compute)
    if settings.lora:
        return Learner(engine, WithoutAdapters(policy.scorer), critic)
    return Learner(engine, load_start().scorer, critic)
