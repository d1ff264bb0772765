"""Errors that a user can act on. The command line prints them without a traceback."""

import re


def redact_passwords(text: str) -> str:
    """Libraries quote a server's whole address when they cannot reach it."""
    return re.sub(r"://[^/\s]*@", "://", text)


class TrimtabError(Exception):
    """The root of every error that Trimtab raises on purpose."""


class SettingsError(TrimtabError):
    """A setting is unknown, impossible or points at nothing."""


class DataError(TrimtabError):
    """A file is missing or unreadable, or its contents failed a check."""


class BusyError(TrimtabError):
    """Another process is working in the same folder."""


class TransientError(TrimtabError):
    """The same call may well succeed if it is tried again."""


class DivergedError(TrimtabError):
    """A model's logits are not finite."""


class EpisodeError(TrimtabError):
    """Something other than the policy broke one episode, which is then left out."""
