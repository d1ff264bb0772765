"""The base of every group of settings."""

import re
import shlex
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from trimtab.errors import SettingsError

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


def _holds_no_secret(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("should start with http:// or https:// and a host")
    if "@" in parts.netloc or parts.query:
        raise ValueError("must hold no password or query. An endpoint takes api_key_env")
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_holds_no_secret)]


class Endpoint(Section):
    url: Url
    """The base address. A chat endpoint's usually ends in `/v1`."""
    api_key_env: str | None = None
    """The name of the environment variable that holds its key."""
    concurrency: PositiveInt = 8
    """Teacher or judge calls in flight at once."""
    max_calls: PositiveInt = 20_000
    """A stage stops rather than call a teacher or judge more often than this."""
    timeout: PositiveFloat = 120.0
    """Seconds to wait for an answer."""
    retries: NonNegativeInt = 6
    """Further tries after 429, 5xx or no answer, with waits that double from half a second."""

    # As with the address, the message does not repeat what may be a secret.
    @field_validator("api_key_env")
    @classmethod
    def _is_a_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch("[A-Z_][A-Z0-9_]*", name):
            raise ValueError("should be a variable's name, like OPENAI_API_KEY, and not the key")
        return name


def find_endpoint(endpoints: Mapping[str, Endpoint], name: str) -> Endpoint:
    if name not in endpoints:
        raise SettingsError(f"params.yaml gives no address for '{name}'. Set endpoints.{name}.url.")
    return endpoints[name]
