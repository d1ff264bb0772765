"""Runs each episode's environment in a worker process of its own.

A worker that hangs, crashes or exceeds its memory limit fails only its own episode. Whatever it
leaks is freed when the episode ends.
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
from trimtab.rollout.env_runner import EnvCall, EnvRunnerFactory, WorkerFactory
from trimtab.rollout.settings import WorkerSettings
from trimtab.utils import callables

_POLL_SECONDS = 0.05
_STDERR = 2


@dataclass(frozen=True)
class Worker:
    pid: int
    conn: Connection
    initial_rss_mb: float


class ForkServer:
    """Starts the `env_forkserver` process, and asks it to fork and kill workers."""

    def __init__(self, factory: WorkerFactory) -> None:
        self._conn, child_conn = Pipe()
        with child_conn:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-um",
                    "trimtab.rollout.env_forkserver",
                    str(child_conn.fileno()),
                ],
                pass_fds=[child_conn.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=_STDERR,
                env=os.environ | {"PYTHONHASHSEED": "0"},  # Makes the order of sets repeatable.
                start_new_session=True,  # It must outlive this process, to kill the workers.
            )
        self.close = weakref.finalize(self, _stop, self._conn, self._process)
        self._conn.send(sys.path)
        if error := self._request(callables.dumps(factory)):
            raise error

    def fork(self) -> Worker:
        conn, child_conn = Pipe()
        with child_conn:
            return Worker(self._request(None, child_conn), conn, rss_mb(self._process.pid))

    def kill(self, worker: Worker) -> int:
        """Kills the worker, and returns its exit code."""
        try:
            return int(self._request(worker.pid))
        finally:
            worker.conn.close()

    def _request(self, message: Any, worker_conn: Connection | None = None) -> Any:
        try:
            self._conn.send(message)
            if worker_conn:
                send_handle(self._conn, worker_conn.fileno(), self._process.pid)
            return self._conn.recv()
        except BaseException as error:
            self._conn.close()  # A late answer would be taken for that of the next request.
            if isinstance(error, EOFError | OSError):
                raise TransientError("The process that starts environment workers died.") from error
            raise


def _stop(conn: Connection, process: "subprocess.Popen[bytes]") -> None:
    conn.close()
    try:
        process.wait(5)
    except subprocess.TimeoutExpired:
        process.kill()


def describe_exit(code: int) -> str:
    return (code < 0 and signal.strsignal(-code)) or f"exit code {code}"


def rss_mb(pid: int) -> float:
    """Returns a process's resident memory, or 0 where there is no /proc."""
    with suppress(OSError):
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE / 2**20
    return 0.0


class WorkerPool:
    """An `EnvPool` that enforces the `workers` settings, with one process for each episode."""

    def __init__(self, factory: EnvRunnerFactory, settings: WorkerSettings) -> None:
        self.capacity = settings.episodes
        self._settings = settings
        self._forkserver = ForkServer(factory)
        self._workers: dict[int, Worker] = {}
        self._queued: dict[int, EnvCall] = {}
        self._running_since: dict[int, float] = {}
        self._next_limit_check = 0.0

    def submit(self, episode: int, call: EnvCall) -> None:
        self._queued[episode] = call

    def collect(self, skip_slow: bool) -> dict[int, Any]:
        results: dict[int, Any] = {}
        self._dispatch()
        while self._running_since and not results:
            stop_waiting = skip_slow and all(map(self._is_slow, self._running_since.values()))
            results = self._receive_ready(0 if stop_waiting else _POLL_SECONDS)
            if stop_waiting:
                break
        return results

    def poll(self) -> dict[int, Any]:
        self._dispatch()
        return self._receive_ready(0)

    def release(self, episode: int) -> None:
        self._queued.pop(episode, None)
        self._running_since.pop(episode, None)
        if worker := self._workers.pop(episode, None):
            with suppress(TransientError):  # The fork server died, and its workers with it.
                self._forkserver.kill(worker)

    def _receive_ready(self, timeout: float) -> dict[int, Any]:
        results: dict[int, Any] = {}
        conns = {self._workers[episode].conn: episode for episode in self._running_since}
        ready = wait(list(conns), timeout)
        check_limits = time.monotonic() >= self._next_limit_check
        if check_limits:
            self._next_limit_check = time.monotonic() + _POLL_SECONDS
        for conn, episode in conns.items():
            if conn in ready:
                results[episode] = self._receive(episode)
            elif check_limits and (problem := self._check_limits(episode)):
                self.release(episode)
                results[episode] = EpisodeError(problem)
        return results

    def _dispatch(self) -> None:
        while self._queued and len(self._running_since) < self._settings.calls:
            episode = next(iter(self._queued))
            if episode not in self._workers:
                self._workers[episode] = self._forkserver.fork()
            with suppress(ConnectionError):  # A dead worker is noticed when its result is read.
                self._workers[episode].conn.send(self._queued.pop(episode))
            self._running_since[episode] = time.monotonic()

    def _receive(self, episode: int) -> Any:
        del self._running_since[episode]
        try:
            result = self._workers[episode].conn.recv()
        except (EOFError, OSError):
            code = self._forkserver.kill(self._workers.pop(episode))
            return EpisodeError(f"the environment's process died ({describe_exit(code)})")
        problem = self._check_memory_limit(episode)
        return EpisodeError(problem) if problem else result

    def _is_slow(self, since: float) -> bool:
        patience = self._settings.patience
        return patience is not None and time.monotonic() - since > patience

    def _check_limits(self, episode: int) -> str | None:
        limit = self._settings.timeout
        if time.monotonic() - self._running_since[episode] > limit:
            return f"the environment gave no answer in {limit:g} s (workers.timeout)"
        return self._check_memory_limit(episode)

    def _check_memory_limit(self, episode: int) -> str | None:
        worker, limit = self._workers[episode], self._settings.memory_mb
        if rss_mb(worker.pid) - worker.initial_rss_mb > limit:
            return f"the environment grew by more than {limit} MB (workers.memory_mb)"
        return None
