"""Provides file locks, which the operating system releases even if their holder is killed."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trimtab.errors import BusyError


@contextmanager
def hold_lock(path: Path, what: str, timeout: float = 2.0) -> Iterator[None]:
    """Holds an exclusive lock for the block, or raises a BusyError.

    Args:
        path: The lock file, which is created if needed.
        what: Names the locked resource in the error message.
        timeout: Seconds to wait. The default gives a holder that was just killed time to exit.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + timeout
    with path.open("a+") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise BusyError(
                        f"{what} is busy: process {path.read_text()} is running in it. "
                        "Wait for it to end, or stop it."
                    ) from None
                time.sleep(0.05)
        file.truncate(0)
        file.write(str(os.getpid()))
        file.flush()
        yield


def lock_holder(path: Path) -> str | None:
    """Returns the id of the process that holds a lock, or None if it is free."""
    with suppress(FileNotFoundError), path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # `hold_lock` waits out this moment.
        except BlockingIOError:
            return file.read()
    return None


@contextmanager
def lock_database_creation(path: Path) -> Iterator[None]:
    """Locks a SQLite file while the block creates or opens it.

    Schema migrations break if two run at once or one is killed. A database whose creation was
    interrupted is therefore deleted first.
    """
    marker = path.with_name(f"{path.name}.creating")
    with hold_lock(path.with_name(f"{path.name}.lock"), str(path), timeout=300):
        if marker.exists():
            for suffix in ("", "-journal", "-wal", "-shm"):
                path.with_name(path.name + suffix).unlink(missing_ok=True)
        if not path.exists():
            marker.touch()
        yield
        marker.unlink(missing_ok=True)
