"""Addresses are kept apart from what is asked of them, so that a move reruns nothing."""

import re
from collections.abc import Mapping
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from trimtab.errors import SettingsError
from trimtab.section import Section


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
