"""Trains the warm start with RL, and exports the policy that did best on validation."""

import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

from trimtab.callbacks import CallbackList
from trimtab.datasets.replay import hash_task
from trimtab.datasets.verdicts import require_passed
from trimtab.models.card import TrainedOn
from trimtab.stages.context import Context
from trimtab.tracking.charts import write_plots
from trimtab.tracking.group_samples import GroupSamples, remove_other_samples
from trimtab.tracking.webhook import GuardWebhook
from trimtab.training.state import RLState
from trimtab.utils.files import atomic_write, write_json


def run(context: Context) -> None:
    workspace, warm_start = context.workspace, context.workspace.model("sft")
    require_passed(workspace.validation("rollouts"), warm_start)
    callback = context.callback
    if context.ranks.is_main_process:
        samples = GroupSamples(workspace.group_samples, context.settings.tracking)
        callback = CallbackList(GuardWebhook(context.settings.registry.name), samples, callback)
    with (
        context.training_run("rl") as (tracker, checkpoints),
        replace(context.build.resuming(checkpoints.folder), callback=callback) as build,
        build.rl_trainer(
            partial(build.policy, warm_start),
            context.tasks("train"),
            context.tasks("validation"),
            checkpoints,
            workspace.reports / "rl.jsonl",
            tracker,
        ) as trainer,
    ):
        best = trainer.train()
        if context.ranks.is_main_process:
            _write_outputs(context, trainer.state, best)


def _write_outputs(context: Context, state: RLState, best: Path) -> None:
    workspace, success = context.workspace, state.best.mean("success")
    played = [task for task in context.tasks("train") if task.id in state.task_ids]
    with atomic_write(workspace.model("rl")) as draft:
        shutil.copytree(best, draft)
        context.model_card(state.best.iteration).write(draft)
        TrainedOn.read(workspace.model("sft")).plus(map(hash_task, played)).write(draft)
    write_json(workspace.rl_observations, {"hashes": sorted(state.observations)})
    write_plots(workspace.reports / "plots", state.records)
    remove_other_samples(workspace.group_samples, state.records)
    summary = {
        "iterations": state.iteration,
        "best_iteration": state.best.iteration,
        "best_validation_success": success,
        "rollbacks": state.guard.rollbacks,
        "ended_by": state.ending.kind if state.ending else "budget",
    }
    diagnosis = {"diagnosis": state.ending.text} if state.ending else {}
    write_json(workspace.reports / "rl_summary.json", summary | diagnosis)
    context.callback.on_message(
        f"Exported iteration {state.best.iteration}, which won {success:.1%} "
        "of the validation tasks."
    )
