"""Defines the errors that a user can act on. The command line prints them without a traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager


class TrimtabError(Exception):
    """The base class of every error that Trimtab raises on purpose."""


class SettingsError(TrimtabError):
    """A setting is unknown, invalid or refers to something that does not exist."""


class DataError(TrimtabError):
    """A file is missing or unreadable, or its contents failed a check."""


class BusyError(TrimtabError):
    """Another process is working in the same folder."""


class TransientError(TrimtabError):
    """A call failed, but may succeed if it is retried."""


class DivergedError(TrimtabError):
    """A model's logits are not finite."""


class EpisodeError(TrimtabError):
    """One episode failed for a reason other than the policy, and is left out of training."""


class ImageError(EpisodeError):
    """A picture is corrupt, past a limit, or given by its address."""


@contextmanager
def naming_part(part: str) -> Iterator[None]:
    """Starts the message of an error in the block with the part of a mixture, if there is one."""
    try:
        yield
    except TrimtabError as error:
        if part:
            error.args = (f"Part '{part}': {error}",)
        raise


def redact_passwords(text: str) -> str:
    """Removes credentials from URLs in `text`, since libraries put whole URLs in their errors."""
    return re.sub(r"://[^/\s]*@", "://", text)
