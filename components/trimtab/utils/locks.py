"""Locks that the operating system releases however their holder ends."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from trimtab.errors import BusyError


@contextmanager
def hold_lock(path: Path, what: str, timeout: float = 2.0) -> Iterator[None]:
    """Waits `timeout` seconds, which lets a holder that was just killed go, and then gives up."""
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


@contextmanager
def lock_database_creation(path: Path) -> Iterator[None]:
    """Guards the first use of a SQLite file, whose migrations survive neither a race nor a kill."""
    unfinished = path.with_name(f"{path.name}.creating")
    with hold_lock(path.with_name(f"{path.name}.lock"), str(path), timeout=300):
        if unfinished.exists():
            for suffix in ("", "-journal", "-wal", "-shm"):
                path.with_name(path.name + suffix).unlink(missing_ok=True)
        if not path.exists():
            unfinished.touch()
        yield
        unfinished.unlink(missing_ok=True)
