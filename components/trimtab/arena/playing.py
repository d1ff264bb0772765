"""Trains and scores one run of an arena."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from trimtab.arena.trial import Trial
from trimtab.datasets.tasks import read_tasks
from trimtab.evaluation.results import Results, evaluate
from trimtab.files import remove, write_json
from trimtab.hashing import derive_seed
from trimtab.policy.model import Policy
from trimtab.reporting import Reporter
from trimtab.rollout.players import Resigning
from trimtab.stability.standing import Standing
from trimtab.stages.models import load_base, load_from
from trimtab.stages.playing import make_rollouts
from trimtab.stages.sampling import Sampling
from trimtab.stages.tracked import make_checkpoints
from trimtab.stages.training import Trained, train
from trimtab.tracking.curves import curve
from trimtab.tracking.store import open_store


def play(trial: Trial, reporter: Reporter) -> None:
    context = replace(trial.context, reporter=reporter)
    checkpoints = make_checkpoints(context, trial.folder / "checkpoints")
    warm_start = partial(_load, trial, trial.workspace.model("sft"))
    load_start = warm_start if trial.is_cloned else partial(load_base, context)
    with (
        open_store(trial.workspace.state) as store,
        trial.tracked(store) as run,
        Sampling(context, trial.folder) as sampling,
    ):
        is_scored = not trial.entry.is_tuning
        trained = train(context, load_start, sampling, run, checkpoints, trial.folder, is_scored)
        scores = _scores(trial, trained, sampling) if is_scored else {}
        write_json(trial.folder / "result.json", _summary(trained) | scores)
        remove(checkpoints.folder)
        trial.log(run)


def _load(trial: Trial, folder: Path) -> Policy:
    return load_from(trial.context, folder, trial.context.settings.prompt)


def _summary(trained: Trained) -> dict[str, Any]:
    state = trained.state
    phases = (v for record in state.records for k, v in record.items() if k.startswith("seconds_"))
    return {
        "iterations": state.iteration,
        "env_steps": state.env_steps,
        "optimizer_steps": sum(record.get("optimizer_steps", 0) for record in state.records),
        "tokens_sampled": sum(record["tokens_sampled"] for record in state.records),
        "seconds": sum(phases),
        "rollbacks": state.guard.rollbacks,
        "ended_by": state.ending.kind if state.ending else "budget",
        "best_iteration": state.best.iteration,
        "last_validation_success": curve(state.records, "validation_success")[-1][1],
    }


def _scores(trial: Trial, trained: Trained, sampling: Sampling) -> dict[str, Any]:
    min_drop = trial.context.settings.rl.guard.min_drop
    last = _score(trial, trained.last, sampling)
    best = last if trained.best == trained.last else _score(trial, trained.best, sampling)
    fallen = Standing.of(best.groups, 0).fall_to(Standing.of(last.groups, 0), min_drop)
    return {"best": best.summary(), "last": last.summary(), "collapsed": bool(fallen)}


def _score(trial: Trial, model: Path, sampling: Sampling) -> Results:
    settings, rollouts = trial.context.settings, make_rollouts(trial.context)
    return evaluate(
        rollouts,
        Resigning(sampling.actor(_load(trial, model), settings.evaluate.temperature)),
        read_tasks(trial.fresh_tasks),
        settings.evaluate.episodes_per_task,
        derive_seed(settings.seed, "arena"),
    )
