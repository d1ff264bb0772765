from pydantic import Field, NonNegativeFloat, PositiveInt

from trimtab.utils.settings import Section, Share


class EvaluationSettings(Section):
    temperature: NonNegativeFloat = 0.6
    """The sampling temperature. 0 takes the likeliest token."""
    episodes_per_task: PositiveInt = 1
    """A task's success is the mean over this many episodes."""


class PromotionSettings(Section):
    automatic: bool = True
    """Put each new version before the gate. False leaves that to `trimtab promote`."""
    tasks: PositiveInt | None = None
    """How many held-out tasks both models play. By default, `tasks.test`."""
    min_tasks: PositiveInt = 50
    """On fewer, no champion is replaced."""
    min_gain: float = Field(default=0.01, ge=0, lt=1)
    """The paired 95% interval of the gain in success must lie above this."""
    min_success: Share = 0.05
    """The challenger's least success."""
    min_valid_format: Share = 0.8
    """Its least share of valid turns."""
    min_rewards: dict[str, float] = Field(default={})
    """Its least mean of each named reward, over an episode and before the weight."""
