"""A child process that ends, with all that it started, when its owner does: even by `kill -9`."""

import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from http.client import HTTPException
from typing import IO
from urllib.request import ProxyHandler, build_opener

GRACE_SECONDS = 10

# The shell becomes the command, and leaves a watcher that waits for the owner's pipe to close.
_WATCHED = f"""exec 3<&0 </dev/null
(trap '' TERM; read -r _ <&3; kill -TERM 0; sleep {GRACE_SECONDS}; kill -KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-"""


class ManagedProcess:
    def __init__(
        self, command: Sequence[str], env: Mapping[str, str], log: IO[bytes] | None = None
    ) -> None:
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHED, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=env,
            start_new_session=True,
        )

    @property
    def exit_code(self) -> int | None:
        return self._process.poll()

    def wait_until_healthy(self, health: str, seconds: float) -> bool:
        """Waits until a server answers at this address, or has ended."""
        deadline = time.monotonic() + seconds
        while self.exit_code is None and time.monotonic() < deadline:
            with (
                suppress(OSError, HTTPException),
                build_opener(ProxyHandler({})).open(health, None, 5),
            ):
                return True
            time.sleep(0.2)
        return False

    def close(self) -> None:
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
