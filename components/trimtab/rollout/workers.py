"""A pool of worker processes, one for each episode under way.

A worker that hangs, dies or swells costs only its own episode, and all that it leaked goes with it.
"""

import mmap
import os
import signal
import subprocess
import sys
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe, wait
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from trimtab.errors import EpisodeError, TransientError
from trimtab.rollout.env_runner import EnvCall, EnvRunnerFactory
from trimtab.rollout.settings import WorkerSettings

_POLL_SECONDS = 0.05
_STDERR = 2


@dataclass(frozen=True)
class _Worker:
    pid: int
    line: Connection
    megabytes_at_birth: float


class _EnvForkServer:
    def __init__(self, factory: EnvRunnerFactory) -> None:
        self._line, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-um",
                    "trimtab.rollout.env_forkserver",
                    str(theirs.fileno()),
                ],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                env=os.environ | {"PYTHONHASHSEED": "0"},  # Sets then iterate alike in every run.
                start_new_session=True,  # It must outlast its owner, to end the workers.
            )
        weakref.finalize(self, _dismiss, self._line, self._process)
        self._line.send(sys.path)
        if error := self._ask(factory):
            raise error

    def fork(self) -> _Worker:
        ours, theirs = Pipe()
        with theirs:
            return _Worker(self._ask(None, theirs), ours, _megabytes(self._process.pid))

    def end(self, worker: _Worker) -> int:
        """Gives its exit code."""
        try:
            return int(self._ask(worker.pid))
        finally:
            worker.line.close()

    def _ask(self, request: Any, handed: Connection | None = None) -> Any:
        try:
            self._line.send(request)
            if handed:
                send_handle(self._line, handed.fileno(), self._process.pid)
            return self._line.recv()
        except BaseException as error:
            self._line.close()  # Its next answer would be to this request.
            if isinstance(error, EOFError | OSError):
                raise TransientError("The process that starts environment workers died.") from error
            raise


def _dismiss(line: Connection, process: "subprocess.Popen[bytes]") -> None:
    line.close()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()


def _megabytes(pid: int) -> float:
    """Resident memory, or 0 where there is no /proc."""
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20
    return 0.0


class WorkerPool:
    def __init__(self, factory: EnvRunnerFactory, settings: WorkerSettings) -> None:
        self.capacity = settings.episodes
        self._settings = settings
        self._forkserver = _EnvForkServer(factory)
        self._workers: dict[int, _Worker] = {}
        self._queued: dict[int, EnvCall] = {}
        self._running_since: dict[int, float] = {}
        self._next_inspection = 0.0

    def submit(self, episode: int, call: EnvCall) -> None:
        self._queued[episode] = call

    def collect(self, skip_slow: bool) -> dict[int, Any]:
        results: dict[int, Any] = {}
        self._dispatch()
        while self._running_since and not results:
            is_time_to_go = skip_slow and all(map(self._is_slow, self._running_since.values()))
            results = self._gather(0 if is_time_to_go else _POLL_SECONDS)
            if is_time_to_go:
                break
        return results

    def poll(self) -> dict[int, Any]:
        self._dispatch()
        return self._gather(0)

    def release(self, episode: int) -> None:
        self._queued.pop(episode, None)
        self._running_since.pop(episode, None)
        if worker := self._workers.pop(episode, None):
            with suppress(TransientError):  # Its workers died with it.
                self._forkserver.end(worker)

    def _gather(self, seconds: float) -> dict[int, Any]:
        results: dict[int, Any] = {}
        lines = {self._workers[episode].line: episode for episode in self._running_since}
        ready = wait(list(lines), seconds)
        is_inspecting = time.monotonic() >= self._next_inspection
        if is_inspecting:
            self._next_inspection = time.monotonic() + _POLL_SECONDS
        for line, episode in lines.items():
            if line in ready:
                results[episode] = self._receive(episode)
            elif is_inspecting and (problem := self._overrun(episode)):
                self.release(episode)
                results[episode] = EpisodeError(problem)
        return results

    def _dispatch(self) -> None:
        while self._queued and len(self._running_since) < self._settings.calls:
            episode = next(iter(self._queued))
            if episode not in self._workers:
                self._workers[episode] = self._forkserver.fork()
            with suppress(ConnectionError):  # A dead worker is found when its answer is read.
                self._workers[episode].line.send(self._queued.pop(episode))
            self._running_since[episode] = time.monotonic()

    def _receive(self, episode: int) -> Any:
        del self._running_since[episode]
        try:
            result = self._workers[episode].line.recv()
        except (EOFError, OSError):
            code = self._forkserver.end(self._workers.pop(episode))
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            return EpisodeError(f"the environment's process died ({cause})")
        swelling = self._check_memory_limit(episode)
        return EpisodeError(swelling) if swelling else result

    def _is_slow(self, since: float) -> bool:
        patience = self._settings.patience
        return patience is not None and time.monotonic() - since > patience

    def _overrun(self, episode: int) -> str | None:
        limit = self._settings.timeout
        if time.monotonic() - self._running_since[episode] > limit:
            return f"the environment gave no answer in {limit:g} s (workers.timeout)"
        return self._check_memory_limit(episode)

    def _check_memory_limit(self, episode: int) -> str | None:
        worker, limit = self._workers[episode], self._settings.memory_mb
        if _megabytes(worker.pid) - worker.megabytes_at_birth > limit:
            return f"the environment grew by more than {limit} MB (workers.memory_mb)"
        return None
