"""Trains and scores one run of an arena. Only its worker processes import this module."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from trimtab.arena.runs import Trial
from trimtab.build import Builder
from trimtab.callbacks import Callback, CallbackList
from trimtab.datasets.tasks import read_tasks
from trimtab.evaluation.results import Results, evaluate
from trimtab.rollout.actors import DivergenceSafeActor
from trimtab.tracking.callback import MlflowCallback
from trimtab.tracking.charts import curve
from trimtab.tracking.store import open_store
from trimtab.training.guard import find_regression
from trimtab.training.state import RLState, ValidationResult
from trimtab.utils.files import read_json, remove, write_json
from trimtab.utils.hashing import derive_seed


def train_and_score(trial: Trial, callback: Callback) -> None:
    """Trains a trial, scores its best and last policies, and writes its `result.json`."""
    context, folder = trial.context, trial.folder / "checkpoints"
    timer = _IterationTimer(trial.folder / "times.json")
    callback = CallbackList(callback, timer)
    with (
        open_store(trial.workspace.state) as store,
        trial.mlflow_run(store) as run,
        replace(
            context.build.resuming(folder), callback=callback, server_folder=trial.folder
        ) as build,
    ):
        checkpoints = build.checkpoints("rl", folder)
        warm_start = partial(build.policy_from, trial.workspace.model("sft"))
        with build.rl_trainer(
            warm_start if trial.starts_from_sft else build.base_policy,
            context.tasks("train"),
            context.tasks("validation"),
            checkpoints,
            trial.folder / "rl.jsonl",
            MlflowCallback(run, context.settings.tracking.episode_text),
        ) as trainer:
            timer.start()
            best = last = trainer.train()
            state, is_scored = trainer.state, not trial.spec.is_tuning
            if is_scored and state.best.iteration != state.iteration:
                trainer.export(last := checkpoints.folder / "last")
        del trainer  # Scoring needs the memory of its models.
        scores = _scores(trial, build, best, last) if is_scored else {}
        write_json(trial.folder / "result.json", _summary(state) | timer.totals(state) | scores)
        remove(checkpoints.folder)
        trial.log(run)


class _IterationTimer(Callback):
    """Keeps each iteration's wall and CPU time in a file, so that they survive a resume."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._times: dict[str, list[float]] = read_json(path) if path.exists() else {}

    def start(self) -> None:
        self._wall, self._cpu = time.perf_counter(), _cpu_seconds()

    def on_log(self, stage: str, step: int, metrics: Mapping[str, Any]) -> None:
        wall, cpu = self._wall, self._cpu
        self.start()
        self._times[str(step)] = [self._wall - wall, max(0.0, self._cpu - cpu)]
        write_json(self._path, self._times)

    def totals(self, state: RLState) -> dict[str, float]:
        """Sums the run's iterations. A resumed run replaces the times of those that it repeats."""
        times = [each for step, each in self._times.items() if int(step) <= state.iteration]
        return {
            "wall_seconds": sum(wall for wall, _ in times),
            "cpu_seconds": sum(cpu for _, cpu in times),
        }


def _cpu_seconds() -> float:
    """Returns the CPU time of this process and its descendants, such as environment workers."""
    own, total = psutil.Process(), 0.0
    for process in (own, *own.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            used = process.cpu_times()
            total += used.user + used.system + used.children_user + used.children_system
    return total


def _summary(state: RLState) -> dict[str, Any]:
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


def _scores(trial: Trial, build: Builder, best_model: Path, last_model: Path) -> dict[str, Any]:
    min_drop = trial.context.settings.rl.guard.min_drop
    last = _score(trial, last_model, build)
    best = last if best_model == last_model else _score(trial, best_model, build)
    write_json(trial.folder / "by_task.json", {"best": best.by_task, "last": last.by_task})
    regression = find_regression(
        ValidationResult.of(best.groups, 0), ValidationResult.of(last.groups, 0), min_drop
    )
    return {"best": best.summary(), "last": last.summary(), "collapsed": bool(regression)}


def _score(trial: Trial, model: Path, build: Builder) -> Results:
    settings, rollouts = trial.context.settings, build.episode_source()
    return evaluate(
        rollouts,
        DivergenceSafeActor(build.actor(build.policy_from(model), settings.evaluate.temperature)),
        read_tasks(trial.fresh_tasks),
        settings.evaluate.episodes_per_task,
        derive_seed(settings.seed, "arena"),  # Runs of one seed get the same draws on each task.
    )
