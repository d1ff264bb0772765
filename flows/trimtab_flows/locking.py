"""The workspace lock, which lets one run at a time work in a workspace."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from trimtab.utils.locks import hold_lock
from trimtab.workspace import Workspace

_held: ContextVar[frozenset[Path]] = ContextVar("held_workspaces", default=frozenset())
_thread_locks: dict[Path, threading.Lock] = {}


def holds_lock(workspace: Workspace) -> bool:
    """Returns whether the caller is inside `lock_workspace`, or was started from inside it."""
    return workspace.root.resolve() in _held.get()


@contextmanager
def lock_workspace(workspace: Workspace) -> Iterator[None]:
    """Holds the workspace lock, which is re-entrant.

    Other threads of this process wait for their turn.

    Raises:
        BusyError: Another process holds the lock.
    """
    if holds_lock(workspace):
        yield
        return
    root = workspace.root.resolve()
    with (
        _thread_locks.setdefault(root, threading.Lock()),
        hold_lock(workspace.state / "run.lock", "This workspace"),
    ):
        token = _held.set(_held.get() | {root})
        try:
            yield
        finally:
            _held.reset(token)
