"""The sizes of the task lists, and the thresholds of the two validation stages."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from trimtab.utils.settings import Section, Share


class TaskSettings(Section):
    train: PositiveInt = 4096
    """At most this many training tasks."""
    validation: PositiveInt = 128
    """At most this many tasks to pick the best checkpoint on."""
    test: PositiveInt = 256
    """At most this many held-out tasks."""
    draw: NonNegativeInt = 0
    """Which training tasks: each draw takes the next `train`, and wraps round at the end."""
    validation_share: float = Field(default=0.1, gt=0, lt=1)
    """The share of all possible tasks that is set aside for validation."""
    test_share: float = Field(default=0.1, gt=0, lt=1)
    """The share that is set aside for testing."""
    split_by: str | None = None
    """The task's field whose value decides the split, or `id`. Null lets the environment say."""

    @model_validator(mode="after")
    def _leave_room_for_training(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise ValueError("'validation_share' and 'test_share' leave no task for training")
        return self


class DemoThresholds(Section):
    min_episodes: PositiveInt = 8
    """The fewest demonstrations worth cloning."""
    max_duplicate_share: Share = 0.0
    """The share of episodes that may repeat another."""


class RolloutThresholds(Section):
    groups: PositiveInt = 16
    """How many training tasks to play."""
    group_size: int = Field(default=4, ge=2)
    """Episodes per task."""
    min_valid_format: Share = 0.8
    """The least share of valid turns."""
    max_truncated: Share = 0.1
    """The greatest share of replies cut short, and of episodes ended by a long prompt."""
    max_errors: Share = 0.05
    """The greatest share of episodes in which the environment raised."""
    min_contrast: Share = 0.05
    """The least share of groups whose returns differ."""
