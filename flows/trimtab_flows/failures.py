"""Carries the reason for a stage's failure past DVC, which keeps only the fact of it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trimtab.errors import TransientError, TrimtabError
from trimtab.files import read_json, write_json
from trimtab.workspace import Workspace

_TRANSIENT = (TransientError, ConnectionError, TimeoutError)


def _note(workspace: Workspace) -> Path:
    return workspace.state / "failure.json"


@contextmanager
def noting_failure(workspace: Workspace) -> Iterator[None]:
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
        write_json(_note(workspace), note)
        if isinstance(error, TrimtabError | OSError | KeyboardInterrupt):
            raise SystemExit(1) from error
        raise


def forget_failure(workspace: Workspace) -> None:
    _note(workspace).unlink(missing_ok=True)


def noted_failure(workspace: Workspace, stage: str) -> BaseException:
    if not _note(workspace).exists():
        return TransientError(f"The {stage} stage was killed, perhaps for want of memory.")
    note = read_json(_note(workspace))
    if note["interrupted"]:
        return KeyboardInterrupt()
    return (TransientError if note["transient"] else TrimtabError)(note["message"])
