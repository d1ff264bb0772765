"""Trains the warm start with RL, and exports the policy that did best on validation."""

import shutil
from collections.abc import Mapping
from contextlib import closing
from typing import Any

from trimtab.datasets.verdicts import require_passed
from trimtab.files import append_jsonl, atomically, write_json, write_jsonl
from trimtab.policy.critic import Critic
from trimtab.policy.model import Policy
from trimtab.policy.scoring import Scorer
from trimtab.rollout.local import local_sampler
from trimtab.stages.context import Context
from trimtab.stages.models import load_model, make_card
from trimtab.stages.playing import make_rollouts
from trimtab.stages.tracked import RunReporter, tracked
from trimtab.tracking.curves import points, write_plots
from trimtab.tracking.runs import Run
from trimtab.training.engine import make_engine
from trimtab.training.learner import Learner
from trimtab.training.rl import RlLoop, RlState


class _Journal(RunReporter):
    """Also keeps `rl.jsonl`, which it first rebuilds from the checkpoint's records."""

    def __init__(self, run: Run, context: Context, state: RlState) -> None:
        super().__init__(run, context.reporter)
        self._path = context.workspace.reports / "rl.jsonl"
        write_jsonl(self._path, [])
        for record in state.records:
            self.record(record["iteration"], record)

    def record(self, step: int, values: Mapping[str, Any]) -> None:
        append_jsonl(self._path, values)
        for point in points(values):
            super().record(*point)


def run(context: Context) -> None:
    settings, warm_start = context.settings, context.workspace.model("sft")
    require_passed(context.workspace.validation("rollouts"), warm_start)
    policy = load_model(context, warm_start)
    with (
        tracked(context) as (mlflow_run, checkpoints),
        closing(_make_learner(context, policy)) as learner,
    ):
        state = checkpoints.restore(learner, RlState)
        if state.iteration:
            context.reporter.message(f"Resuming RL after iteration {state.iteration}.")
        loop = RlLoop(
            settings=settings.rl,
            seed=settings.seed,
            rollouts=make_rollouts(context),
            train_tasks=context.tasks("train"),
            validation_tasks=context.tasks("validation"),
            codec=policy.codec,
            sampler=local_sampler(policy),
            learner=learner,
            checkpoints=checkpoints,
            export=policy.save,
            reporter=_Journal(mlflow_run, context, state),
        )
        loop.run(state)
        _write_outputs(context, loop, state)


def _make_learner(context: Context, policy: Policy) -> Learner:
    def another_copy() -> Scorer:
        return load_model(context, context.workspace.model("sft")).scorer

    settings = context.settings.rl
    critic = make_engine(Critic(another_copy()), settings) if settings.has_critic else None
    return Learner(make_engine(policy.scorer, settings), another_copy(), critic)


def _write_outputs(context: Context, loop: RlLoop, state: RlState) -> None:
    workspace = context.workspace
    with atomically(workspace.model("rl")) as draft:
        shutil.copytree(loop.best_folder(state), draft)
        make_card(context, state.best_iteration).write(draft)
    write_json(workspace.rl_observations, {"hashes": sorted(state.observations)})
    write_plots(workspace.reports / "plots", state.records)
    summary = {
        "iterations": state.iteration,
        "best_iteration": state.best_iteration,
        "best_validation_success": state.best_success,
    }
    if stall := loop.stall(state):
        context.reporter.message(stall)
    write_json(workspace.reports / "rl_summary.json", summary | ({"stall": stall} if stall else {}))
    context.reporter.message(
        f"Exported iteration {state.best_iteration}, which won {state.best_success:.1%} "
        "of the validation tasks."
    )
