"""Keeps the worker processes that run a user's agent, and enforces the `workers` limits."""

import asyncio
import os
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from trimtab.errors import EpisodeError, SettingsError, TransientError
from trimtab.harness.runner import AgentFactory
from trimtab.rollout.env_runner import EnvCall
from trimtab.rollout.settings import WorkerSettings
from trimtab.rollout.workers import ForkServer, Worker, describe_exit, rss_mb

KEY_PREFIX = "sk-trimtab-"
_LIMIT_CHECK_SECONDS = 1.0


class WorkerTimeoutError(EpisodeError):
    """A worker took longer than `workers.timeout`."""


def new_key() -> str:
    return KEY_PREFIX + secrets.token_hex(16)


@dataclass(eq=False)
class AgentWorker:
    """A process that has imported the agent. It keeps its key, which its clients may have read."""

    process: Worker
    key: str
    initial_rss_mb: float | None = None

    @property
    def growth_mb(self) -> float:
        """How much its memory has grown since the import."""
        initial = self.initial_rss_mb
        return 0.0 if initial is None else rss_mb(self.process.pid) - initial


class AgentPool:
    """Starts workers as they are needed, and reuses those that ended their episode cleanly."""

    def __init__(self, factory: AgentFactory, settings: WorkerSettings, url: str) -> None:
        self._forkserver, self._settings, self._url = ForkServer(factory), settings, url
        self._idle: list[AgentWorker] = []
        self._imports = asyncio.Semaphore(os.cpu_count() or 1)

    async def acquire(self) -> AgentWorker:
        """Returns a worker, which must then be released or discarded."""
        while self._idle:
            if not (worker := self._idle.pop()).process.conn.poll():
                return worker
            self.discard(worker)  # It has died.
        async with self._imports:
            worker = AgentWorker(self._forkserver.fork(), new_key())
            try:
                await self.call(worker, EnvCall("load", (self._url, worker.key)), "its import")
            except BaseException as error:
                self.discard(worker)
                if isinstance(error, EpisodeError):
                    raise SettingsError(f"Cannot load the agent: {error}.") from error
                raise
        worker.initial_rss_mb = rss_mb(worker.process.pid)
        return worker

    def release(self, worker: AgentWorker) -> None:
        # What earlier episodes leaked must not count against a later one.
        if worker.growth_mb > self._settings.memory_mb / 2:
            self.discard(worker)
        else:
            self._idle.append(worker)

    def discard(self, worker: AgentWorker) -> int:
        """Kills a worker and its descendants, and returns its exit code."""
        if worker in self._idle:
            self._idle.remove(worker)
        with suppress(TransientError):  # The fork server died, and its workers with it.
            return 0 if worker.process.conn.closed else self._forkserver.kill(worker.process)
        return 0

    def idle_worker(self, key: str) -> AgentWorker | None:
        return next((worker for worker in self._idle if worker.key == key), None)

    def close(self) -> None:
        self._forkserver.close()

    async def call(
        self,
        worker: AgentWorker,
        call: EnvCall,
        what: str,
        seconds_used: Callable[[], float] | None = None,
    ) -> Any:
        """Calls a method of the worker's `AgentRunner`, and returns its result.

        Args:
            worker: The worker.
            call: The method and its arguments.
            what: What is being run, for messages.
            seconds_used: Returns the time that counts against `workers.timeout`. By default, that
                is the time since the call began.

        Raises:
            EpisodeError: The call failed, or the worker died or passed a limit.
        """
        conn, loop, started = worker.process.conn, asyncio.get_running_loop(), time.monotonic()
        with suppress(ConnectionError):  # A dead worker is noticed when its result is read.
            conn.send(call)
        readable, timeout, memory = (
            asyncio.Event(),
            self._settings.timeout,
            self._settings.memory_mb,
        )
        loop.add_reader(conn, readable.set)
        try:
            while not conn.poll():
                if (seconds_used() if seconds_used else time.monotonic() - started) > timeout:
                    raise WorkerTimeoutError(f"{what} took over {timeout:g} s (workers.timeout)")
                if worker.growth_mb > memory:
                    raise EpisodeError(f"{what} took over {memory} MB (workers.memory_mb)")
                with suppress(TimeoutError):
                    async with asyncio.timeout(min(_LIMIT_CHECK_SECONDS, timeout)):
                        await readable.wait()
        finally:
            loop.remove_reader(conn)
        try:
            result = conn.recv()
        except (EOFError, OSError):
            cause = describe_exit(self.discard(worker))
            raise EpisodeError(f"the agent's process died ({cause})") from None
        if isinstance(result, Exception):
            raise result
        return result
