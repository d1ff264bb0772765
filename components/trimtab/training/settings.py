"""How cloning and RL are run."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from trimtab.algorithms.presets import apply_preset
from trimtab.algorithms.settings import MethodSettings
from trimtab.evaluation.settings import EvaluationSettings
from trimtab.section import Section, Share


class OptimizerSettings(Section):
    engine: Literal["deepspeed", "torch"] = "deepspeed"
    """What runs the optimiser."""
    learning_rate: PositiveFloat = 1e-5
    """AdamW's rate."""
    weight_decay: NonNegativeFloat = 0.01
    """AdamW's weight decay."""
    max_grad_norm: PositiveFloat = 1.0
    """The gradient is clipped to this norm."""


class SftSettings(OptimizerSettings):
    epochs: PositiveInt = 2
    """Passes over the demonstrations."""
    batch_rows: PositiveInt = 16
    """Turns per optimiser step."""
    warmup_share: Share = 0.1
    """The share of steps over which the rate rises, before its cosine decay."""


class ValidationSettings(EvaluationSettings):
    every: PositiveInt = 10
    """Iterations between validations. The first and last policy are always validated."""


class RlSettings(OptimizerSettings, MethodSettings):
    algorithm: str = "sampo"
    """The preset that fills `loss`, `advantage` and `filter` wherever they are not set."""
    iterations: PositiveInt = 200
    """How many times to roll out and update."""
    learning_rate: PositiveFloat = 1e-6
    """AdamW's rate, which stays constant."""
    groups: PositiveInt = 16
    """Tasks per iteration."""
    group_size: int = Field(default=8, ge=2)
    """Episodes per task. They are compared with each other, so it takes two."""
    minibatch_rows: PositiveInt = 64
    """Turns per optimiser step."""
    stall_iterations: PositiveInt = 10
    """End the run after this many iterations in a row in which every group was flat."""
    validation: ValidationSettings = ValidationSettings()

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, given: Any) -> Any:
        given = {} if given is None else given
        if not isinstance(given, dict):
            return given
        return apply_preset(str(given.get("algorithm", "sampo")), given)


class CheckpointSettings(Section):
    time_share: float = Field(default=0.05, gt=0, le=1)
    """Save as often as this share of the time allows. 1 saves after every step or iteration."""
