"""The `rewards` section: one entry for each named reward."""

from typing import Literal, Self

from pydantic import Field, model_validator

from trimtab.section import Section


class JudgeSettings(Section):
    model: str = Field(min_length=1)
    """The model's name at the endpoint."""
    prompt: str = Field(min_length=1)
    """What to judge. The request for a score from 0 to 10 is added."""
    endpoint: str = "judge"
    """Its entry in `endpoints`."""
    task_fields: tuple[str, ...] = ()
    """The fields of the task to show the judge, such as a reference answer."""


class RewardSettings(Section):
    weight: float = 1.0
    """What it is multiplied by. With 0 it is only logged."""
    function: str | None = None
    """`file.py:name` or `package.module:name`, called with the task and the turn or episode."""
    judge: JudgeSettings | None = None
    per: Literal["episode", "turn"] = "episode"
    """What the function or judge is given."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.function and self.judge:
            raise ValueError("give 'function' or 'judge', not both")
        if self.per == "turn" and not (self.function or self.judge):
            raise ValueError("'per' needs a 'function' or a 'judge'")
        return self
