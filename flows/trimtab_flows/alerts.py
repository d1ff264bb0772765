"""Sends a run's failure to the webhook."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from trimtab.errors import BusyError, TrimtabError
from trimtab.settings import load_settings
from trimtab.tracking.webhook import announce
from trimtab.workspace import Workspace


@contextmanager
def announcing_failure(workspace: Workspace) -> Iterator[None]:
    try:
        yield
    except BusyError:
        raise
    except Exception as error:
        kind = "" if isinstance(error, TrimtabError) else f"{type(error).__name__}: "
        announce_failure(workspace, f"The run failed. {kind}{error}")
        raise


def announce_failure(workspace: Workspace, text: str) -> None:
    name = workspace.root.name
    with suppress(TrimtabError):  # The settings may be what failed.
        name = load_settings(workspace.params).registry.name
    announce("failure", name, text)
