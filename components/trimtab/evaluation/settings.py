"""The settings of evaluation and of the promotion gate."""

from pydantic import Field, NonNegativeFloat, PositiveInt

from trimtab.utils.settings import Section, Share


class EvaluationSettings(Section):
    temperature: NonNegativeFloat = 0.6
    """The sampling temperature. 0 takes the likeliest token."""
    episodes_per_task: PositiveInt = 1
    """A task's success is the mean over this many episodes."""


class PromotionSettings(Section):
    automatic: bool = True
    """Run the promotion gate on each new version. False leaves that to `trimtab promote`."""
    tasks: PositiveInt | None = None
    """How many held-out tasks both models are evaluated on. By default, `tasks.test`."""
    min_tasks: PositiveInt = 50
    """The fewest tasks that both models must finish for the champion to be replaced."""
    min_gain: float = Field(default=0.01, ge=0, lt=1)
    """The paired 95% interval of the gain in success must lie above this."""
    min_success: Share = 0.05
    """The challenger's minimum success rate."""
    min_valid_format: Share = 0.8
    """The challenger's minimum share of valid turns."""
    min_rewards: dict[str, float] = Field(default={})
    """The challenger's minimum for each named reward, as a mean per episode before its weight."""
