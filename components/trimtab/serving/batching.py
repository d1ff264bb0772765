"""Gathers the requests that arrive over HTTP into batches for an actor."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any

from trimtab.rollout.source import Actor, ActorRequest, Response

_GATHER_SECONDS = 0.003


class CallerExecutor(Executor):
    """Runs its jobs in whichever thread calls `run_next`.

    The model then stays in the thread that loaded it, which has its CUDA device and gets Ctrl-C.
    """

    def __init__(self) -> None:
        self._jobs = SimpleQueue[tuple[Future[Any], Callable[[], Any]]]()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = Future[Any]()
        self._jobs.put((future, lambda: fn(*args, **kwargs)))
        return future

    def run_next(self) -> None:
        """Waits for a job and runs it."""
        future, job = self._jobs.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)


class Batcher:
    """Passes requests to an actor: in batches, or one by one if it has a `concurrency`.

    Args:
        actor: Answers the requests.
        executor: Runs the batches.
        is_ready: Says whether to start a batch now, or to wait for more requests.
    """

    def __init__(
        self, actor: Actor, executor: Executor, is_ready: Callable[[], bool] = lambda: True
    ) -> None:
        self.actor, self._executor, self._is_ready = actor, executor, is_ready
        self._threads = ThreadPoolExecutor(actor.concurrency) if actor.concurrency else None
        self._pending: list[tuple[ActorRequest, asyncio.Future[Response]]] = []
        self._draining: asyncio.Task[None] | None = None

    async def submit(self, request: ActorRequest) -> Response:
        loop = asyncio.get_running_loop()
        if self._threads:
            return (await loop.run_in_executor(self._threads, self.actor, [request]))[0]
        self._pending.append((request, future := loop.create_future()))
        if not self._draining or self._draining.done():
            self._draining = asyncio.create_task(self._drain())
        response: Response = await future
        return response

    def close(self) -> None:
        """Drops the requests that have not been answered."""
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
        if self._draining:
            self._draining.cancel()

    async def _drain(self) -> None:
        while self._pending:
            await asyncio.sleep(_GATHER_SECONDS)
            if self._is_ready():
                await self._run_batch()

    async def _run_batch(self) -> None:
        # Sorted, since the order of arrival could otherwise change the rounding.
        batch = sorted(self._pending, key=lambda each: (each[0].group, each[0].seed))
        self._pending = []
        job = asyncio.wrap_future(self._executor.submit(self.actor, [each for each, _ in batch]))
        await asyncio.wait([job])
        for index, (_, future) in enumerate(batch):
            if future.cancelled():
                continue
            if error := job.exception():
                future.set_exception(error)
            else:
                future.set_result(job.result()[index])
