"""Writes an arena's results as JSON and as one self-contained page."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import count, permutations
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import t as student

from trimtab.arena.comparison import POLICIES, Difference, Scores, paired_difference
from trimtab.arena.plan import RunMatrix
from trimtab.arena.runs import Trial
from trimtab.datasets.tasks import read_tasks
from trimtab.evaluation.intervals import Interval
from trimtab.tracking.charts import Chart, curve, render
from trimtab.training.state import events_of
from trimtab.utils.files import write_json, write_text


class CurvePoint(NamedTuple):
    """The validation success of a configuration's seeds, after a number of environment steps."""

    env_steps: float
    mean: float
    min: float
    max: float


@dataclass(frozen=True)
class LeaderboardRow:
    """The results of one configuration over its seeds."""

    name: str
    trials: list[Trial]
    """The trials that finished, one for each seed."""
    tuning_env_steps: int
    """What all of its tuning runs spent."""

    @property
    def seeds(self) -> list[int]:
        return [trial.spec.params["seed"] for trial in self.trials]

    def success(self, policy: str) -> Interval:
        """Returns the mean success of the `last` or the `best` policy, with a 95% interval.

        The interval is Student's over seeds, widened to at least the mean interval over tasks.
        """
        scores = [trial.result[policy] for trial in self.trials]
        mean, low, high = (
            fmean(each[key] for each in scores) for key in ("success", "low", "high")
        )
        if (seeds := len(scores)) > 1:
            error = stdev(each["success"] for each in scores) / math.sqrt(seeds)
            half_width = float(student.ppf(0.975, seeds - 1)) * error
            low, high = min(low, mean - half_width), max(high, mean + half_width)
        return Interval(mean, max(low, 0.0), min(high, 1.0))

    def minus(self, other: "LeaderboardRow", policy: str) -> Difference | None:
        """Returns the paired difference in success, or None if no runs can be paired."""
        return paired_difference(self._scores(policy), other._scores(policy))

    def _scores(self, policy: str) -> Scores:
        trials = zip(self.seeds, self.trials, strict=True)
        return {seed: trial.by_task[policy] for seed, trial in trials if trial.by_task}

    def total(self, name: str) -> float:
        return float(sum(trial.result[name] for trial in self.trials))

    def mean(self, name: str) -> float:
        return self.total(name) / len(self.trials)

    @property
    def cost(self) -> dict[str, float | None]:
        """Returns a run's mean cost. Earlier releases timed only the phases, and not the CPU."""
        results = [trial.result for trial in self.trials]
        has_cpu = all("cpu_seconds" in each for each in results)
        return {
            "env_steps": self.mean("env_steps"),
            "wall_seconds": fmean(each.get("wall_seconds", each["seconds"]) for each in results),
            "cpu_seconds": self.mean("cpu_seconds") if has_cpu else None,
        }

    @cached_property
    def learning_curve(self) -> list[CurvePoint]:
        """Interpolates each seed between its validations. A finished run keeps its last value."""
        curves = [curve(trial.records, "validation_success", "env_steps") for trial in self.trials]
        steps = sorted({step for points in curves for step, _ in points})
        values = np.array([np.interp(steps, *np.array(points).T) for points in curves])
        return [
            CurvePoint(step, fmean(by_seed), min(by_seed), max(by_seed))
            for step, by_seed in zip(steps, values.T.tolist(), strict=True)
        ]


def leaderboard(trials: list[Trial]) -> list[LeaderboardRow]:
    """Ranks the configurations by their last policy, since the best one would hide a collapse."""
    by_name: dict[str, list[Trial]] = {}
    tuning_steps = Counter[str]()
    for trial in trials:
        if trial.is_done and trial.spec.is_tuning:
            tuning_steps[trial.spec.config] += trial.result["env_steps"]
        elif trial.is_done:
            by_name.setdefault(trial.spec.config, []).append(trial)
    rows = [LeaderboardRow(name, own, tuning_steps[name]) for name, own in by_name.items()]
    return sorted(rows, key=lambda each: -each.success("last").estimate)


def best_candidate(tuning: list[Trial]) -> str | None:
    """Returns the candidate whose last policy validated best, or None if no run finished."""
    done = [trial for trial in tuning if trial.is_done]
    best = max(done, key=lambda trial: trial.result["last_validation_success"], default=None)
    return best.spec.candidate if best else None


def baseline_of(rows: list[LeaderboardRow], name: str | None) -> LeaderboardRow | None:
    """Returns the named configuration, or else the leader. None means that it has no result."""
    return next((row for row in rows if name in (None, row.name)), None)


def comparison_notes(rows: list[LeaderboardRow], baseline_name: str | None) -> list[str]:
    """Says what the differences from the baseline leave out."""
    if not (baseline := baseline_of(rows, baseline_name)):
        return [f"The baseline {baseline_name} has no finished run."] if rows else []
    notes = [
        f"An earlier release made {trial.spec.name}, and kept no results by task. To pair that "
        f"run, delete .trimtab/arena/{trial.key} and start the arena again."
        for row in rows
        for trial in row.trials
        if trial.by_task is None
    ]
    by_seeds: dict[tuple[int, ...], list[str]] = {}
    for row in rows:
        found = row.minus(baseline, "last")
        seeds = found.seeds if found else []
        is_whole = len(seeds) == len(row.trials) == len(baseline.trials)
        if row is not baseline and (len(seeds) < 2 or not is_whole):
            by_seeds.setdefault(tuple(seeds), []).append(row.name)
    for shared, names in by_seeds.items():
        if not shared:
            text = "no run can be paired with one of the baseline."
        elif len(shared) == 1:
            text = "with one paired seed, the interval covers tasks only. Another seed may differ."
        else:
            text = f"only the seeds {', '.join(map(str, shared))} are paired with the baseline."
        notes.append(f"{'; '.join(names)}: {text}")
    return notes


def write_report(
    folder: Path, matrix: RunMatrix, trials: list[Trial], failures: Mapping[str, str]
) -> None:
    """Writes `results.json` and `index.html`. `failures` maps a run's name to its error."""
    rows, done = leaderboard(trials), [trial for trial in trials if trial.is_done]
    plan, baseline = matrix.plan, baseline_of(rows, matrix.plan.baseline)
    runs = [
        {
            "contestant": trial.spec.config,
            "seed": trial.spec.params["seed"],
            "tuned": plan.procedure(trial.spec.config).candidates.get(trial.spec.candidate, {}),
            "is_tuning": trial.spec.is_tuning,
            "key": trial.key,
            **trial.result,
        }
        for trial in done
    ]
    results = {
        "contestants": [_describe(row, matrix) for row in rows],
        "baseline": baseline.name if baseline else plan.baseline,
        "pairs": [_describe_pair(*pair) for pair in permutations(rows, 2)],
        "runs": runs,
        "failures": failures,
    }
    write_json(folder / "results.json", results)
    context, tasks = trials[0].context, read_tasks(trials[0].fresh_tasks)
    page = render(
        "arena/report.html",
        title=f"Arena: {context.settings.model.name} on {context.settings.env.name}",
        plan=plan,
        matrix=matrix,
        tasks=len(tasks),
        is_fresh=tasks != context.tasks("validation"),
        rows=rows,
        baseline=baseline,
        policies=POLICIES,
        notes=comparison_notes(rows, plan.baseline),
        charts=_charts(rows),
        ticks=_ticks(max((row.learning_curve[-1].env_steps for row in rows), default=1)),
        trials=done,
        failures=failures,
        events_of=events_of,
    )
    write_text(folder / "index.html", page)


def _describe(row: LeaderboardRow, matrix: RunMatrix) -> dict[str, Any]:
    return {
        "name": row.name,
        **{policy: row.success(policy)._asdict() for policy in POLICIES},
        "seeds": row.seeds,
        "budget": matrix.budget(row.name).model_dump(exclude_none=True),
        **row.cost,
        "tuning_env_steps": row.tuning_env_steps,
        "curve": [point._asdict() for point in row.learning_curve],
    }


def _describe_pair(row: LeaderboardRow, other: LeaderboardRow) -> dict[str, Any]:
    found = {policy: row.minus(other, policy) for policy in POLICIES}
    differences = {policy: each and each.to_json() for policy, each in found.items()}
    return {"contestant": row.name, "against": other.name, **differences}


def _charts(rows: list[LeaderboardRow]) -> list[Chart]:
    """Returns a chart for each configuration. They all have the same axes."""
    means = [[(each.env_steps, each.mean) for each in row.learning_curve] for row in rows]
    charts = []
    for row, mean in zip(rows, means, strict=True):
        lower = [(each.env_steps, each.min) for each in row.learning_curve]
        upper = [(each.env_steps, each.max) for each in row.learning_curve]
        charts.append(Chart(row.name, mean, True, lower + upper[::-1], means))
    return charts


def _ticks(end: float) -> range:
    """Returns at most eight round numbers from 0 to `end`."""
    gaps = (digit * 10**power for power in count() for digit in (1, 2, 5))
    return range(0, int(end) + 1, next(gap for gap in gaps if end < 8 * gap))
