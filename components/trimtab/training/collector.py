"""Rolls out and filters each iteration's batch: in turn, or ahead of training."""

import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

from trimtab.algorithms.filters import RolloutBatch, dynamic_sampling, variance_filter
from trimtab.episodes import Group, Task
from trimtab.errors import TrimtabError
from trimtab.rollout.source import Actor, ActorRequest, EpisodeSource, Response
from trimtab.training.settings import RLSettings
from trimtab.training.shuffling import index_at
from trimtab.training.state import RLState
from trimtab.utils.hashing import derive_seed


class PendingBatch(NamedTuple):
    version: int
    """The oldest that can have sampled any of it. Episodes take newer weights as they come."""
    batch: Future[RolloutBatch]


class RolloutCollector:
    """With `max_staleness` S, the batches of this iteration and the next S are under way at once,
    each in a thread and with environments of its own.
    """

    def __init__(
        self,
        settings: RLSettings,
        seed: int,
        source: EpisodeSource,
        tasks: Sequence[Task],
        actor: Actor,
    ) -> None:
        self._settings, self._seed, self._source, self._tasks = settings, seed, source, tasks
        self._actor, self._size = CancellableActor(actor), settings.groups * settings.online_k
        lanes = settings.max_staleness + 1
        self._lanes = [source.clone() for _ in range(lanes)] if lanes > 1 else []
        self._pool = ThreadPoolExecutor(lanes)
        self._orders: dict[int, PendingBatch] = {}

    def take(self, state: RLState) -> tuple[RolloutBatch, list[Group], int]:
        """This iteration's batch, the groups that were too old, and the next task cursor."""
        if not self._lanes:
            batch = self._collect(self._source, state.iteration, state.task_cursor)
            return batch, [], state.task_cursor + batch.rounds * self._size
        stale = self._drop_stale(state)
        # A batch is ordered before the one ahead of it has shown how many rounds it needs.
        rules = self._settings.filter
        stride = self._size * (rules.max_rounds if rules.name == "dynamic" else 1)
        coming = range(state.iteration, self._settings.iterations)[: len(self._lanes)]
        for ahead, iteration in enumerate(coming):
            if iteration not in self._orders:
                lane = self._lanes[iteration % len(self._lanes)]
                cursor = state.task_cursor + ahead * stride
                ordered = self._pool.submit(self._collect, lane, iteration, cursor)
                self._orders[iteration] = PendingBatch(state.iteration, ordered)
        return self._orders.pop(state.iteration).batch.result(), stale, state.task_cursor + stride

    def close(self) -> None:
        self._actor.is_dismissed.set()
        self._pool.shutdown()

    def _drop_stale(self, state: RLState) -> list[Group]:
        """After a rollback, all that is under way came from a policy that is no more."""
        oldest = max(state.iteration - self._settings.max_staleness, state.guard.rolled_back_at)
        stale = [iteration for iteration, order in self._orders.items() if order.version < oldest]
        return [group for at in stale for group in self._orders.pop(at).batch.result().sampled]

    def _collect(self, source: EpisodeSource, iteration: int, cursor: int) -> RolloutBatch:
        settings, tasks, size = self._settings, self._tasks, self._size

        def roll_out(round_: int) -> list[Group]:
            places = range(cursor + round_ * size, cursor + (round_ + 1) * size)
            chosen = [tasks[index_at(place, len(tasks), self._seed)] for place in places]
            seed = derive_seed(self._seed, "rollout", iteration, round_)
            return source.rollout(self._actor, chosen, settings.group_size, seed)

        rules = settings.filter
        name = rules.name if iteration >= rules.warmup else "none"
        if name == "variance":
            return variance_filter(roll_out(0), rules, settings.advantage)
        rounds = rules.max_rounds if name == "dynamic" else 1
        return dynamic_sampling(roll_out, size, rounds, rules.tolerance)


@dataclass(frozen=True)
class CancellableActor(Actor):
    actor: Actor
    is_dismissed: threading.Event = field(default_factory=threading.Event)

    @property
    def concurrency(self) -> int | None:
        return self.actor.concurrency

    @property
    def follows_expert(self) -> bool:
        return self.actor.follows_expert

    def __call__(self, requests: Sequence[ActorRequest]) -> Sequence[Response]:
        if self.is_dismissed.is_set():
            raise TrimtabError("The run has ended.")
        return self.actor(requests)
