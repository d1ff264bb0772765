"""Samples and filters each iteration's batch, synchronously or ahead of training."""

import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trimtab.algorithms.filters import RolloutBatch, dynamic_sampling, variance_filter
from trimtab.episodes import Group, Task
from trimtab.errors import TrimtabError
from trimtab.rollout.groups import rollout_out_of
from trimtab.rollout.source import Actor, ActorRequest, ActorWrapper, EpisodeSource, Response
from trimtab.training.settings import RLSettings
from trimtab.training.shuffling import task_stream
from trimtab.training.state import RLState
from trimtab.utils.hashing import derive_seed


class CollectedBatch(NamedTuple):
    """Holds one iteration's rollouts."""

    batch: RolloutBatch
    stale: list[Group]
    """The groups of asynchronous batches that were dropped as too old."""
    next_cursor: int
    """The task cursor for the next iteration."""


class PendingBatch(NamedTuple):
    version: int
    """The policy version when the batch was started. Later turns may use newer weights."""
    batch: Future[RolloutBatch]


class RolloutCollector:
    """Chooses each iteration's tasks, rolls them out and applies the filter.

    With `max_staleness` S above 0, rollouts are asynchronous: the batches of this iteration and the
    next S are sampled at once, each in its own thread and from its own clone of the source.
    """

    def __init__(
        self,
        settings: RLSettings,
        seed: int,
        source: EpisodeSource,
        tasks: Sequence[Task],
        actor: Actor,
        weights: Mapping[str, float] | None = None,
        expert: Actor | None = None,
    ) -> None:
        self._settings, self._seed, self._source, self._expert = settings, seed, source, expert
        self._task_at = task_stream(tasks, weights or {}, seed)
        self._actor, self._size = CancellableActor(actor), settings.groups * settings.online_k
        workers = settings.max_staleness + 1
        self._worker_sources = [source.clone() for _ in range(workers)] if workers > 1 else []
        self._pool = ThreadPoolExecutor(workers)
        self._pending: dict[int, PendingBatch] = {}

    def next_batch(self, state: RLState) -> CollectedBatch:
        """Returns this iteration's rollouts. It does not change `state`."""
        if not self._worker_sources:
            batch = self._collect(self._source, state.iteration, state.task_cursor)
            return CollectedBatch(batch, [], state.task_cursor + batch.rounds * self._size)
        stale = self._drop_stale(state)
        # A batch starts before the previous one's rounds are known, so each reserves the maximum.
        filtering = self._settings.filter
        stride = self._size * (filtering.max_rounds if filtering.name == "dynamic" else 1)
        upcoming = range(state.iteration, self._settings.iterations)[: len(self._worker_sources)]
        for ahead, iteration in enumerate(upcoming):
            if iteration not in self._pending:
                source = self._worker_sources[iteration % len(self._worker_sources)]
                cursor = state.task_cursor + ahead * stride
                future = self._pool.submit(self._collect, source, iteration, cursor)
                self._pending[iteration] = PendingBatch(state.iteration, future)
        batch = self._pending.pop(state.iteration).batch.result()
        return CollectedBatch(batch, stale, state.task_cursor + stride)

    def close(self) -> None:
        """Cancels the pending batches and waits for their threads."""
        self._actor.is_cancelled.set()
        self._pool.shutdown()

    def _drop_stale(self, state: RLState) -> list[Group]:
        """Drops pending batches that are too old, or were sampled by a rolled-back policy."""
        oldest = max(state.iteration - self._settings.max_staleness, state.guard.rolled_back_at)
        stale = [
            iteration for iteration, pending in self._pending.items() if pending.version < oldest
        ]
        batches = [self._pending.pop(iteration).batch.result() for iteration in stale]
        return [group for batch in batches for group in batch.sampled + batch.expert]

    def _collect(self, source: EpisodeSource, iteration: int, cursor: int) -> RolloutBatch:
        batch = self._sample(source, iteration, cursor)
        failed = [
            group.task
            for group in batch.sampled
            if group.episodes and not any(episode.success for episode in group.episodes)
        ]
        if not (self._expert and failed):
            return batch
        seed = derive_seed(self._seed, "expert", iteration)
        out_of = self._size * self._settings.group_size
        return replace(batch, expert=rollout_out_of(source, self._expert, failed, 1, seed, out_of))

    def _sample(self, source: EpisodeSource, iteration: int, cursor: int) -> RolloutBatch:
        settings, size = self._settings, self._size

        def roll_out(round_: int) -> list[Group]:
            positions = range(cursor + round_ * size, cursor + (round_ + 1) * size)
            chosen = list(map(self._task_at, positions))
            seed = derive_seed(self._seed, "rollout", iteration, round_)
            return source.rollout(self._actor, chosen, settings.group_size, seed)

        filtering = settings.filter
        name = filtering.name if iteration >= filtering.warmup else "none"
        if name == "variance":
            return variance_filter(roll_out(0), filtering, settings.advantage)
        rounds = filtering.max_rounds if name == "dynamic" else 1
        return dynamic_sampling(roll_out, size, rounds, filtering.tolerance)


@dataclass(frozen=True)
class CancellableActor(ActorWrapper):
    """Wraps an actor so that background rollouts stop at their next turn once the run ends."""

    is_cancelled: threading.Event = field(default_factory=threading.Event)

    def __call__(self, requests: Sequence[ActorRequest]) -> Sequence[Response]:
        if self.is_cancelled.is_set():
            raise TrimtabError("The run has ended.")
        return self.actor(requests)
