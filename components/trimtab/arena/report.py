"""Writes an arena's results as JSON and as one self-contained page."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

import numpy as np
from scipy.stats import t as student

from trimtab.arena.plan import RunMatrix
from trimtab.arena.runs import Trial
from trimtab.datasets.tasks import read_tasks
from trimtab.evaluation.intervals import Interval
from trimtab.tracking.charts import Chart, Line, curve, render
from trimtab.training.state import events_of
from trimtab.utils.files import write_json, write_text


@dataclass(frozen=True)
class LeaderboardRow:
    """The results of one configuration over its seeds."""

    name: str
    trials: list[Trial]
    """The trials that finished, one for each seed."""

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

    def total(self, name: str) -> float:
        return float(sum(trial.result[name] for trial in self.trials))

    def mean(self, name: str) -> float:
        return self.total(name) / len(self.trials)

    def learning_curve(self, over: str) -> tuple[Line, Line]:
        """Returns the seeds' mean validation success, and the outline of their range.

        `over` is the metric on the x axis. A run that ended early keeps its last value.
        """
        curves = [curve(trial.records, "validation_success", over) for trial in self.trials]
        steps = sorted({step for points in curves for step, _ in points})
        values = np.array([np.interp(steps, *np.array(points).T) for points in curves])
        mean, low, high = (
            list(zip(steps, each.tolist(), strict=True))
            for each in (values.mean(0), values.min(0), values.max(0))
        )
        return mean, low + high[::-1]


def leaderboard(trials: list[Trial]) -> list[LeaderboardRow]:
    """Ranks the configurations by their last policy, since the best one would hide a collapse."""
    by_name: dict[str, list[Trial]] = {}
    for trial in trials:
        if trial.is_done and not trial.spec.is_tuning:
            by_name.setdefault(trial.spec.config, []).append(trial)
    rows = [LeaderboardRow(*each) for each in by_name.items()]
    return sorted(rows, key=lambda each: -each.success("last").estimate)


def best_candidate(tuning: list[Trial]) -> str | None:
    """Returns the candidate whose last policy validated best, or None if no run finished."""
    done = [trial for trial in tuning if trial.is_done]
    best = max(done, key=lambda trial: trial.result["last_validation_success"], default=None)
    return best.spec.candidate if best else None


def write_report(
    folder: Path, matrix: RunMatrix, trials: list[Trial], failures: Mapping[str, str]
) -> None:
    """Writes `results.json` and `index.html`. `failures` maps a run's name to its error."""
    rows, done = leaderboard(trials), [trial for trial in trials if trial.is_done]
    table = [
        {"name": each.name, **{name: each.success(name)._asdict() for name in ("last", "best")}}
        for each in rows
    ]
    runs = [
        {
            "contestant": trial.spec.config,
            "seed": trial.spec.params["seed"],
            "tuned": matrix.plan.candidates.get(trial.spec.candidate, {}),
            "is_tuning": trial.spec.is_tuning,
            "key": trial.key,
            **trial.result,
        }
        for trial in done
    ]
    write_json(folder / "results.json", {"contestants": table, "runs": runs, "failures": failures})
    over = "env_steps" if matrix.budget.env_steps else "iteration"
    curves = {each.name: each.learning_curve(over) for each in rows}
    means = [mean for mean, _ in curves.values()]
    context, tasks = trials[0].context, read_tasks(trials[0].fresh_tasks)
    page = render(
        "arena/report.html",
        title=f"Arena: {context.settings.model.name} on {context.settings.env.name}",
        plan=matrix.plan,
        budget=matrix.budget,
        tasks=len(tasks),
        is_fresh=tasks != context.tasks("validation"),
        rows=rows,
        charts=[Chart(name, mean, True, band, means) for name, (mean, band) in curves.items()],
        trials=done,
        failures=failures,
        events_of=events_of,
    )
    write_text(folder / "index.html", page)
