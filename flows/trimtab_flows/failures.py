"""Reports failures: from a stage to its run, since DVC drops the reason, and on to the webhook."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trimtab.errors import BusyError, TransientError, TrimtabError
from trimtab.settings import load_settings
from trimtab.tracking.webhook import announce
from trimtab.utils.files import read_json, write_json
from trimtab.workspace import Workspace

_TRANSIENT = (TransientError, ConnectionError, TimeoutError)


def _failure_file(workspace: Workspace, rank: int | None = None) -> Path:
    return workspace.state / ("failure.json" if rank is None else f"failure-{rank:05d}.json")


@contextmanager
def record_failure(workspace: Workspace, rank: int | None = None) -> Iterator[None]:
    """Writes an exception to a file for the run to report. Only a bug prints a traceback here."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        is_ours = isinstance(error, TrimtabError)
        failure = {
            "message": str(error) if is_ours else f"{type(error).__name__}: {error}",
            "transient": isinstance(error, _TRANSIENT),
            "interrupted": isinstance(error, KeyboardInterrupt),
        }
        write_json(_failure_file(workspace, rank), failure)
        if isinstance(error, TrimtabError | OSError | KeyboardInterrupt):
            raise SystemExit(1) from error
        raise


def clear_failures(workspace: Workspace) -> None:
    """Deletes the failures that earlier attempts recorded."""
    for path in workspace.state.glob("failure*.json"):
        path.unlink(missing_ok=True)


def stage_failure(workspace: Workspace) -> BaseException | None:
    """Returns the failure that the last stage recorded, if it recorded one."""
    path = _failure_file(workspace)
    return _read(path) if path.exists() else None


def rank_failure(workspace: Workspace) -> BaseException | None:
    """Returns the failure of the lowest rank that was not merely interrupted."""
    failures = map(_read, sorted(workspace.state.glob("failure-*.json")))
    return next((each for each in failures if isinstance(each, TrimtabError)), None)


def _read(path: Path) -> BaseException:
    failure = read_json(path)
    if failure["interrupted"]:
        return KeyboardInterrupt()
    return (TransientError if failure["transient"] else TrimtabError)(failure["message"])


@contextmanager
def notify_on_failure(workspace: Workspace) -> Iterator[None]:
    """Posts an exception of the block to the webhook, unless the workspace was only busy."""
    try:
        yield
    except BusyError:
        raise
    except Exception as error:
        kind = "" if isinstance(error, TrimtabError) else f"{type(error).__name__}: "
        notify_failure(workspace, f"The run failed. {kind}{error}")
        raise


def notify_failure(workspace: Workspace, text: str) -> None:
    """Posts a `failure` event to the webhook."""
    name = workspace.root.name
    with suppress(TrimtabError):  # The settings may be what failed.
        name = load_settings(workspace.params).registry.name
    announce("failure", name, text)
