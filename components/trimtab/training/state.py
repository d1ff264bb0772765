"""What an RL run remembers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, pvariance
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel

from trimtab.algorithms.schedules import ScheduleState
from trimtab.episodes import Group, valid_share


class GuardState(BaseModel):
    """The guard's memory, which a rollback does not rewind."""

    anchor: int = 0
    """The last iteration from before any decline."""
    rollbacks: int = 0
    rolled_back_at: int = 0
    entropy_floor: float | None = None
    announced: set[str] = set()
    """Troubles that go on, and that the user has been told of."""


Kind = Literal["nonfinite", "collapse", "rollback", "stop", "stall", "solved"]

EVENTS = "events"


@dataclass(frozen=True)
class Event:
    kind: Kind
    text: str


def events_of(records: Iterable[Mapping[str, Any]]) -> list[tuple[int, Event]]:
    """Each with its iteration."""
    return [(each["iteration"], Event(**own)) for each in records for own in each.get(EVENTS, ())]


Measure = Literal["success", "reward", "valid_format"]

_STANDARD_ERRORS = 3
_FORMAT_DROP = 0.5


class Drop(NamedTuple):
    size: float
    standard_error: float
    span: float
    """The range of the values, which gives rewards a scale."""

    def exceeds(self, floor: float) -> bool:
        return self.size > max(floor, _STANDARD_ERRORS * self.standard_error)


class ValidationResult(BaseModel):
    iteration: int
    by_task: dict[str, dict[Measure, float]]

    @classmethod
    def of(cls, groups: Sequence[Group], iteration: int) -> Self:
        by_task: dict[str, dict[Measure, float]] = {
            group.task.id: {
                "success": fmean(episode.success for episode in group.episodes),
                "reward": fmean(group.returns),
                "valid_format": valid_share(group.episodes),
            }
            for group in groups
            if group.episodes
        }
        return cls(iteration=iteration, by_task=by_task)

    def mean(self, measure: Measure) -> float:
        return fmean(own[measure] for own in self.by_task.values())

    @property
    def rank(self) -> tuple[float, float]:
        return self.mean("success"), self.mean("reward")

    def drop_to(self, later: "ValidationResult", measure: Measure) -> Drop:
        """Paired by task. An imagined win and loss keep a few tasks from seeming certain."""
        pairs = [
            (own[measure], later.by_task[task][measure])
            for task, own in self.by_task.items()
            if task in later.by_task
        ]
        if not pairs:
            return Drop(0.0, 0.0, 0.0)
        span = max(map(max, pairs)) - min(map(min, pairs)) if measure == "reward" else 1.0
        drops = [before - after for before, after in pairs]
        variance = pvariance([*drops, span, -span])
        return Drop(fmean(drops), math.sqrt(variance / (len(drops) + 2)), span)

    def is_matched_by(self, later: "ValidationResult") -> bool:
        """Whether `later` is as good, as far as the tasks can tell."""
        drops = (self.drop_to(later, "success"), self.drop_to(later, "reward"))
        return all(drop.size <= drop.standard_error for drop in drops)

    def find_regression(self, later: "ValidationResult", min_drop: float) -> Measure | None:
        """What collapsed, if anything did. While success rises, nothing has."""
        success, reward = self.drop_to(later, "success"), self.drop_to(later, "reward")
        if success.size < 0:
            return None
        # A weak policy has no ten points to lose.
        if success.exceeds(min(min_drop, self.mean("success") / 2)):
            return "success"
        if reward.exceeds(min_drop * reward.span):
            return "reward"
        is_garbled = reward.size >= 0 and self.drop_to(later, "valid_format").exceeds(_FORMAT_DROP)
        return "valid_format" if is_garbled else None


Record = dict[str, Any]


class RLState(BaseModel):
    """With the weights and the optimiser, all that a run needs to go on as if never stopped."""

    iteration: int = 0
    """How many iterations are finished, which is also the policy's version."""
    reviewed: int = 0
    """How many the guard has judged: one fewer, if the sampler was lost while it validated."""
    task_cursor: int = 0
    env_steps: int = 0
    best: ValidationResult = ValidationResult(iteration=0, by_task={})
    """Of the policy that is to be exported."""
    switches: ScheduleState = ScheduleState()
    switches_at_anchor: ScheduleState = ScheduleState()
    guard: GuardState = GuardState()
    ending: Event | None = None
    """Why the run is over, unless it simply spent its budget."""
    records: list[Record] = []
    observations: set[int] = set()
