from pydantic import NonNegativeFloat, PositiveInt

from trimtab.section import Section


class EvaluationSettings(Section):
    temperature: NonNegativeFloat = 0.6
    """The sampling temperature. 0 takes the likeliest token."""
    episodes_per_task: PositiveInt = 1
    """A task's success is the mean over this many episodes."""
