"""Process supervision: no process outlives the one that started it, even after `kill -9`.

`ManagedProcess` supervises any program from the outside. `die_with` is for Trimtab's own
processes, which watch an ancestor themselves.
"""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from typing import IO
from urllib.request import ProxyHandler, build_opener

GRACE_SECONDS = 10
"""How long a process gets between SIGTERM and SIGKILL."""

_POLL_SECONDS = 0.1

# The shell becomes the command. It leaves a watcher behind that stops the whole process group
# when its standard input, a pipe from the parent, is closed.
_SUPERVISOR_SCRIPT = f"""exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill -TERM 0; sleep {GRACE_SECONDS}; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-"""


class ManagedProcess:
    """Runs a program in its own process group, which ends on `close` or when this process ends.

    Args:
        command: The program and its arguments.
        env: Its whole environment.
        log: A file for its output. By default it shares this process's output.
    """

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], log: IO[bytes] | None = None
    ) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SUPERVISOR_SCRIPT, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=env,
            start_new_session=True,
        )

    @property
    def exit_code(self) -> int | None:
        """Returns the exit code, or None while the program runs."""
        return self._process.poll()

    def wait_until_healthy(self, url: str, seconds: float) -> bool:
        """Waits until `url` answers. Returns False if the program ends or the time runs out."""
        deadline = time.monotonic() + seconds
        while self.exit_code is None and time.monotonic() < deadline:
            with (
                suppress(OSError, HTTPException),
                build_opener(ProxyHandler({})).open(url, None, 5),
            ):
                return True
            time.sleep(0.2)
        return False

    def close(self) -> None:
        """Stops the program and its children with SIGTERM, and then with SIGKILL."""
        self._signal(signal.SIGTERM)
        try:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(GRACE_SECONDS)
        finally:
            self._signal(signal.SIGKILL)
            self._process.communicate()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def die_with(ancestor: int, *, whole_group: bool = False) -> Callable[[], None]:
    """Starts a thread that kills this process once an ancestor, or a process in between, is gone.

    Args:
        ancestor: The ancestor's process id.
        whole_group: Whether to kill this process's whole process group.

    Returns:
        A function that ends the thread, which a process must call before it forks.
    """
    stopped = threading.Event()

    def watch() -> None:
        while _descends_from(ancestor):
            if stopped.wait(_POLL_SECONDS):
                return
        os.kill(0 if whole_group else os.getpid(), signal.SIGKILL)

    def stop() -> None:
        stopped.set()
        thread.join()

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    return stop


def _descends_from(ancestor: int) -> bool:
    pid = os.getppid()
    try:
        while pid not in (ancestor, 0, 1):
            # The parent's id is the second field after the command, which may contain anything.
            pid = int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):  # There is no /proc, or a process ended during the walk.
        return _exists(ancestor)
    return pid == ancestor


def _exists(pid: int) -> bool:
    try:
        with suppress(PermissionError):
            os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def interrupt_on_signals() -> None:
    """Makes both SIGINT and SIGTERM raise `KeyboardInterrupt` in the main thread."""
    handler = signal.getsignal(signal.SIGINT)  # A background job starts with SIGINT ignored.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler if callable(handler) else signal.default_int_handler)
