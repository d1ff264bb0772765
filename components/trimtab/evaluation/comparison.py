"""Compares two models task by task, for the promotion gate and `trimtab compare`."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Self

from trimtab.episodes import Episode
from trimtab.errors import DataError
from trimtab.evaluation.intervals import Interval, paired_interval
from trimtab.evaluation.results import Results
from trimtab.evaluation.settings import METRICS
from trimtab.utils.settings import suggest


@dataclass(frozen=True)
class Scorecard:
    """Holds the parts of one model's evaluation that a comparison and the gate read."""

    by_task: Mapping[str, float]
    """The success rate on each task."""
    valid_format: float = 1.0
    rewards: Mapping[str, float] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)
    """The type of each task that has one."""
    metric_by_task: Mapping[str, float] | None = None
    """Each task's mean of the compared metric, unless that is success."""
    turns: float = 0.0
    tokens: float = 0.0
    """The sampled tokens. Like `turns` and `rewards`, it is a mean per episode."""
    broken: Mapping[str, float] = field(default_factory=dict)
    """The share of episodes in which the environment failed, for each task that has any."""
    parts: Mapping[str, str] = field(default_factory=dict)
    """The part of each task, in a mixture."""

    @classmethod
    def of(cls, results: Results, metric: str = "success") -> Self:
        """Summarises results. `metric` is `success`, `score`, `return` or a reward's name."""
        summary = results.summary()
        # A reward's floor must hold in each part that has the reward, and in no other.
        by_env = [part["rewards"] for part in summary.get("by_env", {"": summary}).values()]
        return cls(
            results.by_task,
            summary["valid_format"],
            {name: min(own[name] for own in by_env if name in own) for name in summary["rewards"]},
            results.types,
            None if metric == "success" else _metric_by_task(results, metric),
            summary["turns"],
            fmean(episode.sampled_tokens for episode in results.episodes),
            {
                group.task.id: len(group.errors) / (len(group.errors) + len(group.episodes))
                for group in results.groups
                if group.errors
            },
            {group.task.id: group.task.part for group in results.groups if group.task.part},
        )

    @property
    def values(self) -> Mapping[str, float]:
        """Returns each task's mean of the compared metric."""
        return self.by_task if self.metric_by_task is None else self.metric_by_task

    def counting_errors_as(self, worst: float) -> dict[str, float]:
        """Returns `values`, with `worst` for each episode that broke the environment."""
        values = dict(self.values)
        for task in self.broken.keys() & values.keys():
            values[task] += self.broken[task] * (worst - values[task])
        return values


def _metric_by_task(results: Results, metric: str) -> dict[str, float]:
    def measure(episode: Episode) -> float:
        built_in = {"score": episode.score, "return": episode.total_reward}
        value = built_in.get(metric, episode.reward_parts.get(metric, 0.0))
        if not math.isfinite(value):
            raise DataError(f"The {metric} on task {episode.task_id} is {value}, not a number.")
        return value

    finished = (group for group in results.groups if group.episodes)
    return {group.task.id: fmean(map(measure, group.episodes)) for group in finished}


@dataclass(frozen=True)
class Comparison:
    """Pairs two models' results by task. A task counts once, however many episodes it has."""

    new: Scorecard
    old: Scorecard

    @property
    def is_success(self) -> bool:
        return self.new.metric_by_task is None

    @cached_property
    def pairs(self) -> dict[str, tuple[float, float]]:
        """Returns the old and the new model's result on each task that either finished.

        An episode that broke the environment gets the worst result: a failure, or the lowest value
        that either model has on any task. Otherwise, breaking it would be better than losing.
        """
        cards = self.old, self.new
        worst = 0.0 if self.is_success else min(min(card.values.values()) for card in cards)
        old, new = (card.counting_errors_as(worst) for card in cards)
        return {task: (old.get(task, worst), new.get(task, worst)) for task in {**new, **old}}

    @cached_property
    def gains(self) -> dict[str, float]:
        """Returns the new model's gain on each task."""
        return {task: new - old for task, (old, new) in self.pairs.items()}

    def missing_reward(self, metric: str) -> str | None:
        """Says so if `metric` is a reward that no episode got, which is likely a misspelling."""
        if metric in METRICS or metric in (seen := {**self.new.rewards, **self.old.rewards}):
            return None
        return f"No episode got a reward called '{metric}'. {suggest(metric, [*METRICS, *seen])}"

    def gain(self, error: float = 0.05) -> Interval:
        """Returns the mean gain, with an interval that misses it with the chance `error`."""
        return paired_interval(list(self.gains.values()), error, self.is_success)

    @cached_property
    def by_type(self) -> dict[str, Interval]:
        """Returns the gain on each type of task. The intervals hold together at 95%."""
        return self._by(self.new.types)

    @cached_property
    def by_env(self) -> dict[str, Interval]:
        """Returns the gain on each part of a mixture. The intervals hold together at 95%."""
        return self._by(self.new.parts)

    @property
    def in_success(self) -> "Comparison":
        """The same comparison with success as its metric."""
        return Comparison(*(replace(card, metric_by_task=None) for card in (self.new, self.old)))

    def _by(self, types: Mapping[str, str]) -> dict[str, Interval]:
        grouped = defaultdict[str, list[float]](list)
        for task in sorted(types.keys() & self.gains.keys()):
            grouped[types[task]].append(self.gains[task])
        # This is a Bonferroni correction: among many types, one would often regress by chance.
        return {
            name: paired_interval(grouped[name], 0.05 / len(grouped), self.is_success)
            for name in sorted(grouped)
        }

    def describe(self, gain: Interval) -> str:
        """Formats a gain and its interval, in points if the metric is success."""
        if self.is_success:
            return "{:+.1f} points ({:+.1f} to {:+.1f})".format(*(100 * each for each in gain))
        return "{:+.3g} ({:+.3g} to {:+.3g})".format(*gain)
