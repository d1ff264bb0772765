"""The base of every group of settings."""

import shlex
from difflib import get_close_matches
from typing import Annotated, Any, get_args

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

Share = Annotated[float, Field(ge=0, le=1)]


def _has_words(command: str) -> str:
    if not shlex.split(command):  # Which also refuses an open quotation.
        raise ValueError("should be a command")
    return command


Command = Annotated[str, AfterValidator(_has_words)]


def suggest(word: str, known: list[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    nearest = get_close_matches(word, known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


class Section(BaseModel):
    """Immutable settings that refuse unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        if given is None:  # A YAML heading with nothing under it.
            return {}
        if not isinstance(given, dict):
            return given
        for key, value in given.items():
            field = cls.model_fields.get(key)
            if field is None:
                raise ValueError(f"unknown key '{key}'. {suggest(str(key), [*cls.model_fields])}")
            # Pydantic would read `true` as the number 1.
            if type(value) is bool and bool not in (field.annotation, *get_args(field.annotation)):
                raise ValueError(f"'{key}' cannot be {str(value).lower()}")
        return given
