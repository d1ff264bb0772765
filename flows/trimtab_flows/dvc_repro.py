"""The process in which DVC runs one stage. It is started for every stage, so it imports little.

DVC needs the workspace as its working directory and gives a stage its own standard output. A
separate process lets the caller choose both without changing its own.
"""

import logging
import os
import re
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc.stage.exceptions import StageCmdFailedError

from trimtab.errors import TrimtabError
from trimtab.utils.processes import die_with
from trimtab.workspace import Workspace
from trimtab_flows.interrupts import OWNER_PID, Interrupts


@contextmanager
def open_repo(workspace: Workspace, holds_lock: bool = True) -> Iterator[Repo]:
    """Opens the workspace's DVC repository, and turns DVC's errors into a `TrimtabError`.

    A caller without the workspace's lock must leave DVC's own alone, since a run may be writing it.
    """
    logging.getLogger("dvc").setLevel(logging.ERROR)
    if holds_lock:
        _remove_dead_locks(workspace.root / ".dvc/tmp/rwlock")
    try:
        with Repo(str(workspace.root)) as repo:
            yield repo
    except DvcException as error:
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise TrimtabError(f"DVC: {error}{cause}") from error


def _remove_dead_locks(path: Path) -> None:
    """Removes DVC's lock file if a kill has left it in a state that DVC refuses to start on.

    The file may be empty, since DVC rewrites it in place. Or it may name a killed process that
    init has not reaped yet, which DVC takes for a live one.
    """
    with suppress(FileNotFoundError):
        text = path.read_text(encoding="utf-8")
        holders = [int(pid) for pid in re.findall(r'"pid": (\d+)', text)]
        if not text or (holders and all(map(_is_dead, holders))):
            path.unlink()


def _is_dead(pid: int) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)
    return True


def _reproduce(stage: str) -> bool:
    with open_repo(Workspace(Path.cwd())) as repo:
        try:
            return bool(repo.reproduce(stage, single_item=True))
        except DvcException as error:
            if isinstance(error.__cause__, StageCmdFailedError):
                raise ChildProcessError(str(error.__cause__)) from None
            raise


def _main(stage: str, conn: Connection) -> None:
    """Sends back whether the stage was out of date, or the exception that stopped it."""
    die_with(int(os.environ[OWNER_PID]))
    Interrupts("").install()
    outcome: bool | BaseException
    try:
        try:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])  # The parent blocked it.
            outcome = _reproduce(stage)
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
    except (TrimtabError, OSError, KeyboardInterrupt) as error:
        outcome = error
    with suppress(BrokenPipeError):
        conn.send(outcome)


if __name__ == "__main__":
    _main(sys.argv[1], Connection(int(sys.argv[2]), readable=False))
