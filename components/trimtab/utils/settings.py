"""Defines the base class of all settings sections, shared field types and endpoint settings."""

import re
import shlex
from collections.abc import Collection, Mapping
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


def _check_command(command: str) -> str:
    if not shlex.split(command):  # shlex also raises on an unclosed quote.
        raise ValueError("should be a command")
    return command


Command = Annotated[str, AfterValidator(_check_command)]


def _check_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError("should start with http:// or https:// and a host")
    if "@" in parts.netloc or parts.query:
        raise ValueError(
            "must not contain a password or a query. Give an endpoint's key with api_key_env"
        )
    return url.rstrip("/")


Url = Annotated[str, AfterValidator(_check_url)]


def suggest(word: str, known: list[str]) -> str:
    """Returns a sentence that suggests the name closest to `word`, or lists all `known` names."""
    nearest = get_close_matches(word, known, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(known)}."


def choose_part(parts: Collection[str], given: str | None, option: str) -> str:
    """Returns the part of a mixture that a user named, which may be left out if there is only one.

    Args:
        parts: The names of the parts. Without a mixture there is one, named "".
        given: What the user named.
        option: How a user names a part, such as `--part`.
    """
    if not given and len(parts) == 1:
        return next(iter(parts))
    if not given:
        raise SettingsError(f"This is a mixture. Name a part with {option}: {', '.join(parts)}.")
    if "" in parts:
        raise SettingsError(f"{option} is for a mixture, and this has one environment.")
    if given not in parts:
        raise SettingsError(f"The mixture has no part '{given}'. {suggest(given, [*parts])}")
    return given


_NAMES_IN_VERL_AND_TRL = {
    "lr": "learning_rate",
    **dict.fromkeys(("n", "num_generations"), "group_size"),
    **dict.fromkeys(("epochs", "num_iterations", "ppo_epochs"), "passes"),
    "ppo_mini_batch_size": "minibatch_rows",
}


def _explain_unknown_key(key: str, known: list[str]) -> str:
    section, dot, rest = key.partition(".")
    if dot and section in known:
        hint = f"Put '{rest}' inside the section '{section}'."
    else:
        ours = _NAMES_IN_VERL_AND_TRL.get(key, key)
        hint = suggest(ours if ours in known else key, known)
    return f"unknown key '{key}'. {hint}"


def _name_keys(annotation: Any) -> str:
    """Lists the keys of a field that is a section, to end a sentence. Any other gives ""."""
    for kind in (annotation, *get_args(annotation)):
        if hasattr(kind, "model_fields"):
            return f". It is a section, with the keys {', '.join(kind.model_fields)}."
    return ""


class Section(BaseModel):
    """The base class of settings sections, which are immutable and reject unknown keys."""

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
        known = [*cls.model_fields]
        if unknown := [_explain_unknown_key(str(key), known) for key in given if key not in known]:
            raise ValueError(" Also, ".join(unknown))
        for key, value in given.items():
            field = cls.model_fields[key]
            # Pydantic would read `true` as the number 1.
            if type(value) is bool and bool not in (field.annotation, *get_args(field.annotation)):
                raise ValueError(
                    f"'{key}' cannot be {str(value).lower()}{_name_keys(field.annotation)}"
                )
        return given


class Endpoint(Section):
    """Configures one HTTP service under `endpoints`."""

    url: Url
    """The base URL. For a chat endpoint it usually ends in `/v1`."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the API key."""
    concurrency: PositiveInt = 8
    """The maximum number of teacher or judge calls in flight at once."""
    max_calls: PositiveInt = 20_000
    """The maximum number of teacher or judge calls in one stage, which stops at this limit."""
    timeout: PositiveFloat = 120.0
    """Seconds to wait for a response."""
    retries: NonNegativeInt = 6
    """Retries after a 429, a 5xx or no response. The wait starts at half a second and doubles."""

    # The message does not repeat the value, which may be the key itself.
    @field_validator("api_key_env")
    @classmethod
    def _check_variable_name(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch("[A-Z_][A-Z0-9_]*", name):
            raise ValueError("should be a variable's name, like OPENAI_API_KEY, and not the key")
        return name


def find_endpoint(endpoints: Mapping[str, Endpoint], name: str) -> Endpoint:
    """Returns the endpoint called `name`, or raises a SettingsError that says what to set."""
    if name not in endpoints:
        raise SettingsError(f"params.yaml gives no address for '{name}'. Set endpoints.{name}.url.")
    return endpoints[name]
