"""The settings of evaluation and of the promotion gate."""

from typing import Annotated, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from trimtab.utils.settings import Section, Share

METRICS = ("success", "score", "return")
"""What two models can be compared on, besides a named reward."""


class EvaluationSettings(Section):
    temperature: NonNegativeFloat = 0.6
    """The sampling temperature. 0 takes the likeliest token."""
    episodes_per_task: PositiveInt = 1
    """A task's success is the mean over this many episodes."""


class PromotionSettings(Section):
    automatic: bool = True
    """Run the promotion gate on each new version. False leaves that to `trimtab promote`."""
    metric: str = "success"
    """What must improve: `success`, `score`, `return` or a reward's name. Higher is better."""
    tasks: PositiveInt | None = None
    """Evaluate both models on this many held-out tasks: exactly, or with `max_tasks` at least."""
    max_tasks: PositiveInt | None = None
    """The sequential test's budget. By default `tasks` if set, else 2048 or a larger test list."""
    max_repeats: PositiveInt = 8
    """The most times that each task is played, if there are too few tasks for the budget."""
    min_tasks: PositiveInt = 50
    """The fewest tasks that both models must finish for the champion to be replaced."""
    min_gain: NonNegativeFloat = 0.01
    """The paired 95% interval of the gain must lie above this, in the metric's own unit."""
    min_success: Share = 0.05
    """The challenger's minimum success rate."""
    min_valid_format: Share = 0.8
    """The challenger's minimum share of valid turns."""
    min_rewards: dict[str, float] = Field(default={})
    """The challenger's minimum for each named reward, as a mean per episode before its weight."""
    max_mean_turns: PositiveFloat | None = None
    """The challenger's maximum number of turns, as a mean per episode."""
    max_mean_tokens: PositiveFloat | None = None
    """The challenger's maximum number of sampled tokens, as a mean per episode."""
    regression_tasks: list[Annotated[str, Field(coerce_numbers_to_str=True)]] = Field(default=[])
    """The ids of tasks, of any split, on each of which the challenger must win most episodes."""

    @model_validator(mode="after")
    def _a_challenger_can_pass(self) -> Self:
        if self.metric == "success" and self.min_gain >= 1:
            raise ValueError("'min_gain' should be less than 1 for success: 0.01 is one point")
        for name, least in (("tasks", self.tasks or 0), ("min_tasks", self.min_tasks)):
            if self.max_tasks and self.max_tasks < least:
                raise ValueError(f"'max_tasks' is less than '{name}', which is {least}")
        return self
