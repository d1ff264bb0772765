"""Plays a fixed list of tasks and sums up how it went."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from trimtab.episodes import Episode, Group, Task, episodes_of
from trimtab.errors import TrimtabError
from trimtab.evaluation.intervals import paired_interval, success_interval
from trimtab.reporting import SILENT, Reporter
from trimtab.rollout.actor import Actor
from trimtab.rollout.loop import Rollouts
from trimtab.stability.diagnostics import valid_share

_EPISODES_AT_ONCE = 256


@dataclass(frozen=True)
class Results:
    groups: list[Group]

    @property
    def episodes(self) -> list[Episode]:
        return episodes_of(self.groups)

    @property
    def by_task(self) -> dict[str, float]:
        """Each task's success. A task on which the environment always raised has none."""
        return {
            group.task.id: fmean(episode.success for episode in group.episodes)
            for group in self.groups
            if group.episodes
        }

    @property
    def success(self) -> float:
        return fmean(self.by_task.values())

    def summary(self) -> dict[str, Any]:
        shares, episodes = list(self.by_task.values()), self.episodes
        success, low, high = success_interval(shares)
        return {
            "success": success,
            "low": low,
            "high": high,
            "tasks": len(shares),
            "valid_format": valid_share(episodes),
            "score": fmean(episode.score for episode in episodes),
            "turns": fmean(len(episode.turns) for episode in episodes),
            "errors": sum(len(group.errors) for group in self.groups),
            "stop_reasons": dict(Counter(episode.stop_reason.value for episode in episodes)),
        }

    def gain_over(self, other: "Results") -> dict[str, float]:
        """The difference in success, paired by task."""
        mine, theirs = self.by_task, other.by_task
        difference, low, high = paired_interval(
            [mine[id] - theirs[id] for id in mine if id in theirs]
        )
        return {"difference": difference, "low": low, "high": high}


def evaluate(
    rollouts: Rollouts,
    actor: Actor,
    tasks: Sequence[Task],
    episodes_per_task: int,
    seed: int,
    label: str = "evaluate",
    reporter: Reporter = SILENT,
) -> Results:
    """Models that are evaluated with one seed meet the same luck, which sharpens a comparison."""
    groups: list[Group] = []
    at_once = max(1, _EPISODES_AT_ONCE // episodes_per_task)
    reporter.progress(label, 0, len(tasks))
    for start in range(0, len(tasks), at_once):
        groups += rollouts.play(actor, tasks[start : start + at_once], episodes_per_task, seed)
        reporter.progress(label, len(groups), len(tasks))
    if not episodes_of(groups):
        raise TrimtabError(f"The environment failed in every episode: {groups[0].errors[0].error}")
    return Results(groups)
