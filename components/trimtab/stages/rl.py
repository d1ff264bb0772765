"""Trains the warm start with RL, and exports the policy that did best on validation."""

import shutil
from functools import partial
from pathlib import Path

from trimtab.datasets.verdicts import require_passed
from trimtab.files import atomically, write_json
from trimtab.stages.context import Context
from trimtab.stages.models import load_model, make_card
from trimtab.stages.sampling import Sampling
from trimtab.stages.tracked import tracked
from trimtab.stages.training import train
from trimtab.tracking.curves import write_plots
from trimtab.training.state import RlState


def run(context: Context) -> None:
    workspace, warm_start = context.workspace, context.workspace.model("sft")
    require_passed(workspace.validation("rollouts"), warm_start)
    load_start = partial(load_model, context, warm_start)
    with tracked(context) as (mlflow_run, checkpoints), Sampling(context) as sampling:
        trained = train(context, load_start, sampling, mlflow_run, checkpoints, workspace.reports)
        if context.ranks.is_leader:
            _write_outputs(context, trained.state, trained.best)


def _write_outputs(context: Context, state: RlState, best: Path) -> None:
    workspace, success = context.workspace, state.best.mean("success")
    with atomically(workspace.model("rl")) as draft:
        shutil.copytree(best, draft)
        make_card(context, state.best.iteration).write(draft)
    write_json(workspace.rl_observations, {"hashes": sorted(state.observations)})
    write_plots(workspace.reports / "plots", state.records)
    summary = {
        "iterations": state.iteration,
        "best_iteration": state.best.iteration,
        "best_validation_success": success,
        "rollbacks": state.guard.rollbacks,
        "ended_by": state.ending.kind if state.ending else "budget",
    }
    diagnosis = {"diagnosis": state.ending.text} if state.ending else {}
    write_json(workspace.reports / "rl_summary.json", summary | diagnosis)
    context.reporter.message(
        f"Exported iteration {state.best.iteration}, which won {success:.1%} "
        "of the validation tasks."
    )
