"""Compares two configurations of an arena, paired by seed and by task."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trimtab.evaluation.intervals import Interval, seed_and_task_interval

POLICIES = {"last": "last", "best": "exported"}
"""The policies that are scored: their names in stored files, and in reports."""

Scores = Mapping[int, Mapping[str, float]]
"""One policy's success, by seed and then by task."""


@dataclass(frozen=True)
class Difference:
    """One configuration's success minus another's, on the seeds and tasks that both have."""

    interval: Interval
    seeds: list[int]
    tasks: int

    @property
    def verdict(self) -> str:
        _, low, high = self.interval
        return "ahead" if low > 0 else "behind" if high < 0 else "within the noise"

    @property
    def covers(self) -> str:
        """Names the sources of noise that the interval accounts for."""
        return "seeds and tasks" if len(self.seeds) > 1 else "tasks only"

    def to_json(self) -> dict[str, Any]:
        difference, low, high = self.interval
        return {
            "difference": difference,
            "low": low,
            "high": high,
            "verdict": self.verdict,
            "covers": self.covers,
            "seeds": self.seeds,
            "tasks": self.tasks,
        }

    def __str__(self) -> str:
        mean, low, high = (f"{100 * each:+.1f}" for each in self.interval)
        return f"{mean} ({low} to {high})"


def paired_difference(ours: Scores, theirs: Scores) -> Difference | None:
    """Returns our success minus theirs, or None if the two share no seed or no task."""
    if not (seeds := sorted(ours.keys() & theirs.keys())):
        return None
    # A run has no score for a task whose episodes all raised.
    runs = [side[seed] for side in (ours, theirs) for seed in seeds]
    if not (tasks := sorted(set(runs[0]).intersection(*runs))):
        return None
    differences = [[ours[seed][task] - theirs[seed][task] for task in tasks] for seed in seeds]
    return Difference(seed_and_task_interval(differences), seeds, len(tasks))
