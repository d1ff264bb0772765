"""One run owns a workspace, and no process that it starts outlives it."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

import psutil

from trimtab.utils.locks import hold_lock
from trimtab.workspace import Workspace
from trimtab_flows.failures import noting_failure

_OWNER = "TRIMTAB_OWNER_PID"
_SCHEDULE = "TRIMTAB_SCHEDULE_PID"


@contextmanager
def own(workspace: Workspace) -> Iterator[None]:
    with hold_lock(workspace.state / "run.lock", "This workspace"):
        os.environ[_OWNER] = str(os.getpid())
        try:
            yield
        finally:
            del os.environ[_OWNER]


def stop_on_signals() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # A background job starts with SIGINT ignored.
        signal.signal(stop, signal.default_int_handler)


def join_or_own(workspace: Workspace) -> AbstractContextManager[None]:
    """A stage answers to the run that started it. Under plain DVC, or by hand, it is the run."""
    if _OWNER in os.environ:
        die_with_owner()
        return noting_failure(workspace)
    if "DVC_STAGE" in os.environ:
        die_with(_find_dvc())
    return own(workspace)


def _find_dvc() -> int:
    """Some shells stand between it and the stage. They have its variable, which it has not."""
    ancestor = psutil.Process(os.getppid())
    with suppress(psutil.Error):
        while "DVC_STAGE" in ancestor.environ():
            ancestor = psutil.Process(ancestor.ppid())
    return int(ancestor.pid)


def lead_schedule() -> None:
    os.environ[_SCHEDULE] = str(os.getpid())


def die_with_schedule() -> None:
    """A tick that a work pool started has none."""
    if _SCHEDULE in os.environ:
        die_with(int(os.environ[_SCHEDULE]))


def die_with_owner() -> None:
    die_with(int(os.environ[_OWNER]))


def die_with(ancestor: int) -> None:
    """Even after `kill -9` of the ancestor alone, so that its rerun finds the workspace free."""

    def is_orphan() -> bool:
        with suppress(psutil.Error):
            return ancestor not in (parent.pid for parent in psutil.Process().parents())
        return False

    def watch() -> None:
        while os.getppid() == ancestor or not is_orphan():
            time.sleep(0.1)
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()
