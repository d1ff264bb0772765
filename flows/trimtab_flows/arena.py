"""The arena's Prefect flow: the warm start, then a task for each run, then the report."""

import sys
import threading
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prefect import State, flow, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import wait
from prefect.task_runners import ThreadPoolTaskRunner

from trimtab.arena.plan import Entry, RunMatrix
from trimtab.arena.report import best_candidate, rank, write_report
from trimtab.arena.runs import Trial, draw_fresh_tasks
from trimtab.errors import TrimtabError
from trimtab.settings import load_settings
from trimtab.stages.context import Context
from trimtab.tracking.runs import flush_pending_runs, running
from trimtab.tracking.store import Store, open_store
from trimtab.training.state import events_of
from trimtab.utils.hashing import digest
from trimtab.workspace import Workspace
from trimtab_flows.flow_runs import result_of, watched
from trimtab_flows.pipeline import stage
from trimtab_flows.standings import show_leaderboard
from trimtab_flows.trials import Launcher


@dataclass
class Sweep:
    store: Store
    launcher: Launcher
    trials: list[Trial] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    _locks: defaultdict[str, threading.Lock] = field(
        default_factory=lambda: defaultdict(threading.Lock)
    )

    def play_all(self, trials: list[Trial]) -> None:
        """A run that fails does not stop the others."""

        @task(cache_policy=NO_CACHE, task_run_name="{name}")
        def run(name: str, place: int) -> None:
            self._play(trials[place])

        self.trials += trials
        futures = [run.submit(trial.entry.name, place) for place, trial in enumerate(trials)]
        wait(futures)
        for trial, future in zip(trials, futures, strict=True):
            if isinstance(error := future.result(raise_on_failure=False), BaseException):
                self.failures[trial.entry.name] = str(error)

    def _play(self, trial: Trial) -> None:
        with self._locks[trial.key]:  # Two contestants may come to the same settings.
            was_done = trial.is_done
            if was_done:
                with trial.tracked(self.store) as run:
                    trial.log(run)
            else:
                self.launcher.run(trial)
        success = trial.result["last_validation_success"]
        lines = [f"{trial.entry.name}: {success:.1%} on validation{' (kept)' * was_done}."]
        lines += [f"  Iteration {at}: {event.text}" for at, event in events_of(trial.records)]
        sys.stderr.write("\n".join(lines) + "\n")


def run_arena(
    workspace: Workspace, name: str, matrix: RunMatrix, stages: list[str], jobs: int
) -> None:
    @flow(name="trimtab-arena", task_runner=ThreadPoolTaskRunner[Any](max_workers=jobs))
    def arena(root: Path, name: str) -> State[None] | None:
        with watched(workspace) as watch:
            for each in stages:
                stage(root, each)
            print(f"==> arena {name}: {matrix.budget} a run, {jobs} at once", file=sys.stderr)
            with open_store(workspace.state) as store, closing(Launcher(jobs)) as launcher:
                flush_pending_runs(store)
                _hold(Sweep(store, launcher), workspace, name, matrix)
        return watch.state

    result_of(arena(workspace.root, name, return_state=True))


def _hold(contest: Sweep, workspace: Workspace, name: str, matrix: RunMatrix) -> None:
    settings, plan = load_settings(workspace.params), matrix.plan
    shared = Context("tasks", workspace, settings)
    fresh_tasks = draw_fresh_tasks(shared, plan.fresh_tasks)

    def trials_of(entries: list[Entry], parent: str) -> list[Trial]:
        return [Trial(entry, shared, fresh_tasks, parent) for entry in entries]

    key = digest([name, *(trial.key for trial in trials_of(matrix.every_entry(), ""))])
    with running(contest.store, settings.registry.name, f"arena {name}", key, key) as parent:
        parent.log_text("arena.json", plan.model_dump_json(indent=2))
        tuning = {each: trials_of(matrix.tuning(each), parent.id) for each in plan.contestants}
        contest.play_all([trial for own in tuning.values() for trial in own])
        chosen = {each: best_candidate(own) if own else "" for each, own in tuning.items()}
        finals = [matrix.final(each, best) for each, best in chosen.items() if best is not None]
        # Seed by seed, so that an arena which is cut short has something on everybody.
        by_seed = [entry for own in zip(*finals, strict=True) for entry in own]
        contest.play_all(trials_of(by_seed, parent.id))
        folder = workspace.reports / "arena" / name
        write_report(folder, matrix, contest.trials, contest.failures)
        for path in folder.iterdir():
            parent.log_file(path)
        show_leaderboard(rank(contest.trials), folder / "index.html")
        if failed := [f"{run} failed. {reason}" for run, reason in contest.failures.items()]:
            raise TrimtabError("\n".join(failed))
