"""Defines the settings of the task lists and of the two data validation stages."""

from typing import Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from trimtab.utils.settings import Section, Share


class TaskSettings(Section):
    """Configures the `tasks` stage, which builds the training, validation and test lists."""

    train: PositiveInt = 4096
    """The maximum number of training tasks."""
    validation: PositiveInt = 128
    """The maximum number of validation tasks, on which the best checkpoint is chosen."""
    test: PositiveInt = 256
    """The maximum number of test tasks."""
    draw: NonNegativeInt = 0
    """Which block of `train` training tasks to use, from 0. Blocks wrap around at the end."""
    validation_share: float = Field(default=0.1, gt=0, lt=1)
    """The share of all possible tasks that is reserved for validation."""
    test_share: float = Field(default=0.1, gt=0, lt=1)
    """The share of all possible tasks that is reserved for testing."""
    split_by: str | None = None
    """The task field whose hash decides the split, or `id`. Null uses the environment's choice."""

    @model_validator(mode="after")
    def _leave_room_for_training(self) -> Self:
        if self.validation_share + self.test_share >= 1:
            raise ValueError("'validation_share' and 'test_share' leave no task for training")
        return self


class ContinualSettings(Section):
    """Configures how a warm start learns from new data. `--from-champion` switches it on."""

    enabled: bool = False
    """Train `model.warm_start` on the tasks and `collect.logs` that it has not been trained on."""
    replay: float = Field(default=0.5, ge=0, lt=1)
    """The share of earlier tasks and logs that is mixed in against forgetting."""


class DemoThresholds(Section):
    """Configures the `validate_demos` stage, which checks the demonstrations before SFT."""

    min_episodes: PositiveInt = 8
    """The minimum number of demonstrations."""
    max_duplicate_share: Share = 0.0
    """The maximum share of episodes that duplicate another."""


class RolloutThresholds(Section):
    """Configures the `validate_rollouts` stage, which checks sample rollouts before RL."""

    groups: PositiveInt = 16
    """The number of training tasks to roll out."""
    group_size: int = Field(default=4, ge=2)
    """The number of episodes per task."""
    min_valid_format: Share = 0.8
    """The minimum share of valid turns."""
    max_truncated: Share = 0.1
    """The maximum share of truncated replies, and of episodes ended by the prompt limit."""
    max_errors: Share = 0.05
    """The maximum share of episodes in which the environment raised an error."""
    min_contrast: Share = 0.05
    """The minimum share of groups whose returns are not all equal."""
