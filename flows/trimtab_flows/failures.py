"""Carries the reason for a stage's failure past DVC, which keeps only the fact of it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trimtab.errors import BusyError, TransientError, TrimtabError
from trimtab.settings import load_settings
from trimtab.tracking.webhook import announce
from trimtab.utils.files import read_json, write_json
from trimtab.workspace import Workspace

_TRANSIENT = (TransientError, ConnectionError, TimeoutError)


def _note(workspace: Workspace, rank: int | None = None) -> Path:
    return workspace.state / ("failure.json" if rank is None else f"failure-{rank:05d}.json")


@contextmanager
def noting_failure(workspace: Workspace, rank: int | None = None) -> Iterator[None]:
    """Leaves the telling to the run that reads the note. Only a bug's traceback shows here."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        is_ours = isinstance(error, TrimtabError)
        note = {
            "message": str(error) if is_ours else f"{type(error).__name__}: {error}",
            "transient": isinstance(error, _TRANSIENT),
            "interrupted": isinstance(error, KeyboardInterrupt),
        }
        write_json(_note(workspace, rank), note)
        if isinstance(error, TrimtabError | OSError | KeyboardInterrupt):
            raise SystemExit(1) from error
        raise


def forget_failure(workspace: Workspace) -> None:
    for note in workspace.state.glob("failure*.json"):
        note.unlink(missing_ok=True)


def noted_failure(workspace: Workspace, stage: str) -> BaseException:
    if not _note(workspace).exists():
        return TransientError(f"The {stage} stage was killed, perhaps for want of memory.")
    return _read(_note(workspace))


def failure_of_a_rank(workspace: Workspace) -> BaseException | None:
    """The first that says more than that it was told to stop."""
    failures = map(_read, sorted(workspace.state.glob("failure-*.json")))
    return next((each for each in failures if isinstance(each, TrimtabError)), None)


def _read(path: Path) -> BaseException:
    note = read_json(path)
    if note["interrupted"]:
        return KeyboardInterrupt()
    return (TransientError if note["transient"] else TrimtabError)(note["message"])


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
