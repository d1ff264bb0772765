"""How a run is watched."""

from typing import Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from trimtab.section import Section, Share


class DiagnosticSettings(Section):
    high_entropy: NonNegativeFloat = 0.45
    """The mean entropy above which a row counts as `unsure` in the eight buckets."""
    reasoning_every: NonNegativeInt = 5
    """Iterations between measures of the reasoning's mutual information. 0 takes none."""
    reasoning_prompts: int = Field(default=8, ge=2)
    """How many prompts they take."""
    reasoning_samples: PositiveInt = 64
    """At most this many texts are scored after each of those prompts."""


class GuardSettings(Section):
    action: Literal["off", "warn", "stop", "rollback"] = "rollback"
    """What the guard does about a collapse."""
    min_drop: Share = 0.1
    """A smaller fall in validation success is no collapse, however certain it is."""
    max_rollbacks: PositiveInt = 3
    """The collapse after this many rollbacks stops the run."""
    rate_factor: float = Field(default=0.25, gt=0, le=1)
    """Each rollback multiplies the learning rates by this."""
    solved_success: Share = 0.98
    """The training success at which a run with mostly flat groups has solved its task."""

    @model_validator(mode="before")
    @classmethod
    def _read_false_as_off(cls, given: Any) -> Any:
        """YAML 1.1 tools rewrite `off` as `false`."""
        is_false = isinstance(given, dict) and given.get("action") is False
        return given | {"action": "off"} if is_false else given
