"""The state of an RL run, which each checkpoint stores as `state.json`.

Some fields have an alias: it is the key in that file, and must not change.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from operator import not_
from statistics import fmean
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

from trimtab.algorithms.schedules import ScheduleState
from trimtab.episodes import Group, by_part, valid_share

Record = dict[str, Any]
"""The metrics of one iteration, which are one line of `rl.jsonl`."""

EVENTS = "events"
"""The key under which a record lists its events."""

EventKind = Literal["nonfinite", "collapse", "rollback", "stop", "stall", "solved"]
Measure = Literal["success", "reward", "valid_format"]


@dataclass(frozen=True)
class Event:
    """Describes something that the guard found or did, in a message for the user."""

    kind: EventKind
    text: str


def part_metric(part: str, name: str) -> str:
    """Returns the name that a metric of one part of a mixture has in a record."""
    return f"env/{part}/{name}"


def part_metrics(part: str, metrics: Mapping[str, float]) -> Record:
    """Returns the metrics of one part of a mixture under their names in a record."""
    return {part_metric(part, name): value for name, value in metrics.items()}


def latest_by_part(
    records: Sequence[Record], parts: Iterable[str], metric: str
) -> dict[str, float]:
    """Returns each part's latest value of a metric, or 0 if no record has one."""
    keys = {part: part_metric(part, metric) for part in parts}
    return {
        part: next((record[key] for record in reversed(records) if key in record), 0.0)
        for part, key in keys.items()
    }


def events_of(records: Iterable[Mapping[str, Any]]) -> list[tuple[int, Event]]:
    """Returns the events in these records, each with its iteration."""
    return [
        (record["iteration"], Event(**event))
        for record in records
        for event in record.get(EVENTS, ())
    ]


class ValidationResult(BaseModel):
    """Holds one policy's mean success, reward and valid format on each validation task."""

    iteration: int
    by_task: dict[str, dict[Measure, float]]
    by_env: "dict[str, ValidationResult]" = Field(default={}, exclude_if=not_)
    """The same for each part of a mixture."""

    @classmethod
    def of(cls, groups: Sequence[Group], iteration: int) -> Self:
        """Summarises one group per task. A task whose episodes all raised is left out."""
        parts = by_part(group for group in groups if group.episodes)
        by_env = {name: cls._of_tasks(own, iteration) for name, own in parts.items()}
        return cls._of_tasks(groups, iteration).model_copy(update={"by_env": by_env})

    @classmethod
    def _of_tasks(cls, groups: Sequence[Group], iteration: int) -> Self:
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
        """Returns the mean of a measure over the tasks."""
        return fmean(task[measure] for task in self.by_task.values())

    @property
    def sort_key(self) -> tuple[float, float]:
        """Orders results by success, and then by reward."""
        return self.mean("success"), self.mean("reward")


class GuardState(BaseModel):
    """Holds the guard's own state, which a rollback does not restore."""

    model_config = ConfigDict(populate_by_name=True)

    last_good_checkpoint: int = Field(default=0, alias="anchor")
    """The iteration that a rollback restores."""
    rollbacks: int = 0
    rolled_back_at: int = 0
    """The iteration after which the latest rollback happened."""
    entropy_floor: float | None = None
    """The floor that a rollback switched on, if any."""
    is_entropy_bonus_off: bool = Field(default=False, exclude_if=not_)
    """Whether a rollback switched off the entropy bonus, in place of cutting the rate."""
    announced: set[str] = set()
    """The ongoing conditions that have already been reported."""
    best_by_env: dict[str, ValidationResult] = Field(default={}, exclude_if=not_)
    """The best result so far on each part of a mixture. A rising mean cannot lower it."""

    @property
    def rate_cuts(self) -> int:
        """The number of rollbacks that lowered the learning rate."""
        return self.rollbacks - self.is_entropy_bonus_off


class RLState(BaseModel):
    """Holds all that a run needs, besides the weights and the optimizer, to resume exactly."""

    model_config = ConfigDict(populate_by_name=True)

    iteration: int = 0
    """The number of finished iterations, which is also the policy's version."""
    reviewed: int = 0
    """The number that the guard has reviewed: one fewer, if the sampler failed in validation."""
    task_cursor: int = 0
    """The position in the shuffled stream of training tasks."""
    env_steps: int = 0
    best: ValidationResult = ValidationResult(iteration=0, by_task={})
    """The validation result of the best checkpoint, which the run exports."""
    schedules: ScheduleState = Field(default=ScheduleState(), alias="switches")
    last_good_schedules: ScheduleState = Field(default=ScheduleState(), alias="switches_at_anchor")
    """The schedules as they were at the last good checkpoint."""
    guard: GuardState = GuardState()
    ending: Event | None = None
    """The event that ended the run before its budget was spent, if any."""
    records: list[Record] = []
    observations: set[int] = set()
    """The hashes of the observations trained on, for the contamination count."""
    task_ids: set[str] = set()
    """The training tasks that were rolled out."""

    @property
    def required_folders(self) -> tuple[str, str]:
        """Names the folders of the best and the last good checkpoint. They are a stored format."""
        return f"best-{self.best.iteration}", f"anchor-{self.guard.last_good_checkpoint}"
