"""The arena's Prefect flow: the stages before RL, then a task for each trial, then the report."""

import sys
import threading
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from prefect import State, flow, task
from prefect.cache_policies import NO_CACHE
from prefect.futures import wait
from prefect.task_runners import ThreadPoolTaskRunner
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from trimtab.arena.comparison import POLICIES
from trimtab.arena.plan import RunMatrix, RunSpec
from trimtab.arena.report import (
    LeaderboardRow,
    baseline_of,
    best_candidate,
    comparison_notes,
    leaderboard,
    write_report,
)
from trimtab.arena.runs import Trial, draw_fresh_tasks
from trimtab.errors import TrimtabError
from trimtab.settings import load_settings
from trimtab.stages.context import Context
from trimtab.tracking.runs import flush_pending_runs, running
from trimtab.tracking.store import Store, open_store
from trimtab.training.state import events_of
from trimtab.utils.hashing import digest
from trimtab.workspace import Workspace
from trimtab_flows.arena_pool import TrialPool
from trimtab_flows.pipeline import flow_result, run_stages, track_flow_run


def run_arena(
    workspace: Workspace, name: str, matrix: RunMatrix, stages: list[str], jobs: int
) -> None:
    """Runs an arena as a Prefect flow.

    Args:
        workspace: A workspace whose lock the caller holds, and whose fingerprints are fresh.
        name: The name of the report's folder.
        matrix: The runs to do.
        stages: The stages that come before RL.
        jobs: How many trials run at once.
    """

    @flow(name="trimtab-arena", task_runner=ThreadPoolTaskRunner[Any](max_workers=jobs))
    def arena(root: Path, name: str) -> State[None] | None:
        with track_flow_run(workspace) as cancellation:
            outputs = run_stages(workspace, stages)
            budgets = " or ".join(dict.fromkeys(str(matrix.budget(c)) for c in matrix.plan.configs))
            print(f"==> arena {name}: {budgets} a run, {jobs} at once", file=sys.stderr)
            with open_store(workspace.state) as store, closing(TrialPool(jobs)) as pool:
                flush_pending_runs(store)
                upstream = [outputs.get("tasks"), outputs.get("sft")]
                _tune_and_compare(Sweep(store, pool, upstream), workspace, name, matrix)
        return cancellation.state

    flow_result(arena(workspace.root, name, return_state=True))


@dataclass
class Sweep:
    """Runs trials as Prefect tasks, and collects them and their failures."""

    store: Store
    pool: TrialPool
    upstream: list[Any]
    """The results of the stages that the trials depend on, for Prefect's graph."""
    trials: list[Trial] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)
    _locks: defaultdict[str, threading.Lock] = field(
        default_factory=lambda: defaultdict(threading.Lock)
    )

    def run_all(self, trials: list[Trial]) -> None:
        """Runs the trials and waits for them. One that fails does not stop the others."""

        @task(cache_policy=NO_CACHE, task_run_name="{name}")
        def run(name: str, index: int, upstream: list[Any]) -> None:
            self._run(trials[index])

        self.trials += trials
        futures = [run.submit(each.spec.name, i, self.upstream) for i, each in enumerate(trials)]
        wait(futures)
        for trial, future in zip(trials, futures, strict=True):
            if isinstance(error := future.result(raise_on_failure=False), BaseException):
                self.failures[trial.spec.name] = str(error)

    def _run(self, trial: Trial) -> None:
        with self._locks[trial.key]:  # Two configurations may have the same settings.
            was_done = trial.is_done
            if was_done:
                with trial.mlflow_run(self.store) as run:
                    trial.log(run)
            else:
                self.pool.run(trial)
        success = trial.result["last_validation_success"]
        lines = [f"{trial.spec.name}: {success:.1%} on validation{' (kept)' * was_done}."]
        lines += [f"  Iteration {at}: {event.text}" for at, event in events_of(trial.records)]
        sys.stderr.write("\n".join(lines) + "\n")


def _tune_and_compare(sweep: Sweep, workspace: Workspace, name: str, matrix: RunMatrix) -> None:
    settings, plan = load_settings(workspace.params), matrix.plan
    shared = Context("tasks", workspace, settings)
    is_fresh = plan.score_on == "fresh"
    fresh_tasks = (
        draw_fresh_tasks(shared, plan.fresh_tasks) if is_fresh else workspace.tasks("test")
    )

    def make_trials(specs: list[RunSpec], parent_run: str) -> list[Trial]:
        return [Trial(spec, shared, fresh_tasks, parent_run) for spec in specs]

    key = digest([name, *(trial.key for trial in make_trials(matrix.all_runs(), ""))])
    with running(sweep.store, settings.registry.name, f"arena {name}", key, key) as parent:
        parent.log_text("arena.json", plan.model_dump_json(indent=2))
        tuning = {each: make_trials(matrix.tuning_runs(each), parent.id) for each in plan.configs}
        sweep.run_all([trial for trials in tuning.values() for trial in trials])
        chosen = {each: best_candidate(trials) if trials else "" for each, trials in tuning.items()}
        finals = [
            matrix.final_runs(each, best) for each, best in chosen.items() if best is not None
        ]
        # Seed by seed, so that an interrupted arena has a result for every configuration.
        by_seed = [spec for specs in zip_longest(*finals) for spec in specs if spec]
        sweep.run_all(make_trials(by_seed, parent.id))
        folder = workspace.reports / "arena" / name
        write_report(folder, matrix, sweep.trials, sweep.failures)
        for path in folder.iterdir():
            parent.log_file(path)
        rows = leaderboard(sweep.trials)
        _show_leaderboard(rows)
        _show_costs(rows)
        _show_differences(rows, plan.baseline)
        print(f"Report  {folder / 'index.html'}")
        if failed := [f"{run} failed. {reason}" for run, reason in sweep.failures.items()]:
            raise TrimtabError("\n".join(failed))


def _show_leaderboard(rows: list[LeaderboardRow]) -> None:
    table = _table("last policy", "95% interval", "exported", "collapsed", "rollbacks")
    for row in rows:
        last = row.success("last")
        table.add_row(
            Text(row.name),
            f"{last.estimate:.1%}",
            f"{last.low:.1%} to {last.high:.1%}",
            f"{row.success('best').estimate:.1%}",
            f"{row.total('collapsed'):.0f} of {len(row.trials)}",
            f"{row.total('rollbacks'):.0f}",
        )
    Console().print(table)


def _show_costs(rows: list[LeaderboardRow]) -> None:
    table = _table("environment steps a run", "wall seconds", "CPU seconds")
    for row in rows:
        cells = ("" if each is None else f"{each:,.0f}" for each in row.cost.values())
        table.add_row(Text(row.name), *cells)
    Console().print(table)


def _show_differences(rows: list[LeaderboardRow], baseline_name: str | None) -> None:
    if len(rows) < 2:
        return
    if baseline := baseline_of(rows, baseline_name):
        print(f"Difference from {baseline.name}, paired by seed and task:")
        table = _table("policy", "points (95% interval)", "verdict")
        for row in (row for row in rows if row is not baseline):
            for policy, label in POLICIES.items():
                found = row.minus(baseline, policy)
                name = Text(row.name if policy == "last" else "")
                table.add_row(
                    name, label, str(found or ""), found.verdict if found else "not paired"
                )
        Console().print(table)
    for note in comparison_notes(rows, baseline_name):
        print(note)


def _table(*headings: str) -> Table:
    return Table("", *(Column(each, justify="right") for each in headings), box=box.SIMPLE_HEAD)
