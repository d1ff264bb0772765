"""`MixedRollouts`, the `EpisodeSource` for a mixture of environments."""

from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any, Self

from trimtab.episodes import Episode, Task
from trimtab.errors import DataError, naming_part
from trimtab.rollout.env_runner import EnvCall, EnvPool
from trimtab.rollout.episode import EpisodeState, run_episode
from trimtab.rollout.groups import GroupRollouts
from trimtab.rollout.scheduler import Rollouts, RolloutScheduler
from trimtab.rollout.settings import RolloutSettings
from trimtab.rollout.source import Actor, ActorRequest, ActorWrapper, Response
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks


class MixedRollouts(GroupRollouts):
    """Runs each task in the source of its part, with that part's prompts, limits and rewards.

    The episodes of all environments advance together, so that they share the actor's batches.
    Each agent's episodes follow, since an agent runs its own loop.

    Args:
        parts: The source of each part, by name.
        limits: Gives the share of all episodes that may end in an error.
        ranks: The processes that divide the groups among them.
    """

    def __init__(
        self,
        parts: Mapping[str, GroupRollouts],
        limits: RolloutSettings,
        ranks: Ranks = SINGLE_PROCESS,
    ) -> None:
        super().__init__(limits, {}, (), ranks)
        self.parts = parts

    def load_code(self) -> None:
        for name, source in self.parts.items():
            with naming_part(name):
                source.load_code()

    def clone(self) -> Self:
        clone = super().clone()
        clone.parts = {name: source.clone() for name, source in self.parts.items()}
        return clone

    def _play(
        self, actor: Actor, states: Mapping[int, EpisodeState]
    ) -> Generator[tuple[int, Episode]]:
        slots = _indices_by_part((slot, state.task.part) for slot, state in states.items())
        if unknown := sorted(slots.keys() - self.parts.keys()):
            raise DataError(
                f"The task {states[slots[unknown[0]][0]].task.id} is in no part of this mixture. "
                "Make the task lists again: `trimtab run --until tasks`."
            )
        generators, pools = {}, {}
        for slot, state in states.items():
            if isinstance(source := self.parts[state.task.part], Rollouts):
                generators[slot] = run_episode(source.config, state, actor.follows_expert)
                pools[slot] = source.env_pool
        if generators:
            with closing(RolloutScheduler(_EnvPools(pools), actor, generators)) as scheduler:
                yield from scheduler.run()
        for name, own in slots.items():
            if isinstance(source := self.parts[name], Rollouts):
                continue
            alone = {slot: replace(states[slot], task=states[slot].task.alone) for slot in own}
            with closing(source._play(_ActorOfPart(actor, name), alone)) as played:
                for slot, episode in played:
                    yield slot, replace(episode, task_id=states[slot].task.id)

    def _score(self, tasks: Sequence[Task], episodes: list[Episode], total: int) -> list[Episode]:
        scored: dict[int, Episode] = {}
        for name, indices in _indices_by_part(enumerate(task.part for task in tasks)).items():
            own = [tasks[index].alone for index in indices], [episodes[index] for index in indices]
            with naming_part(name):
                scored.update(zip(indices, self.parts[name]._score(*own, total), strict=True))
        return [scored[index] for index in range(len(episodes))]


class _EnvPools:
    """An `EnvPool` that passes each episode's calls to the pool of its own environment."""

    def __init__(self, by_episode: Mapping[int, EnvPool]) -> None:
        self._by_episode, self._pools = by_episode, list(dict.fromkeys(by_episode.values()))
        self.capacity = min(pool.capacity for pool in self._pools)

    def submit(self, episode: int, call: EnvCall) -> None:
        self._by_episode[episode].submit(episode, call)

    def collect(self, skip_slow: bool) -> dict[int, Any]:
        # Polling starts the queued calls of every pool, before any one pool is waited for.
        results = self.poll()
        for pool in self._pools:
            results = results or pool.collect(skip_slow)
        return results

    def poll(self) -> dict[int, Any]:
        return {episode: each for pool in self._pools for episode, each in pool.poll().items()}

    def release(self, episode: int) -> None:
        self._by_episode[episode].release(episode)


@dataclass(frozen=True)
class _ActorOfPart(ActorWrapper):
    """Marks the requests of an agent with its part."""

    part: str

    def count_tokens(self, request: ActorRequest) -> int | None:
        return self.actor.count_tokens(replace(request, part=self.part))

    def __call__(self, requests: Sequence[ActorRequest]) -> Sequence[Response]:
        return self.actor([replace(request, part=self.part) for request in requests])


@dataclass(frozen=True)
class MixedActor(Actor):
    """Passes each request to the actor of its part. The actors must be of one kind."""

    actors: Mapping[str, Actor]

    @property
    def concurrency(self) -> int | None:
        return next(iter(self.actors.values())).concurrency

    @property
    def follows_expert(self) -> bool:
        return next(iter(self.actors.values())).follows_expert

    def count_tokens(self, request: ActorRequest) -> int | None:
        return self.actors[request.part].count_tokens(request)

    def __call__(self, requests: Sequence[ActorRequest]) -> list[Response]:
        responses: dict[int, Response] = {}
        for name, indices in _indices_by_part(enumerate(each.part for each in requests)).items():
            own = self.actors[name]([requests[index] for index in indices])
            responses.update(zip(indices, own, strict=True))
        return [responses[index] for index in range(len(requests))]


def _indices_by_part(parts: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    indices = defaultdict[str, list[int]](list)
    for index, part in parts:
        indices[part].append(index)
    return dict(indices)
