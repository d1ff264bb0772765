"""Runs the scripts of many episodes to their end, between an actor and a host."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import cached_property
from itertools import islice
from typing import Any, Self

from trimtab.chat.prompts import PromptBuilder
from trimtab.chat.settings import PromptSettings
from trimtab.envs.contract import Environment, temporary_env
from trimtab.envs.tools import Toolbox
from trimtab.episodes import Episode, Group, Task
from trimtab.errors import TrimtabError
from trimtab.rollout.env_runner import EnvPool, EnvRunnerFactory, InProcessEnvPool
from trimtab.rollout.episode import EpisodeConfig, Play, Script
from trimtab.rollout.rewards import weigh
from trimtab.rollout.settings import RewardSettings, RolloutSettings, WorkerSettings
from trimtab.rollout.source import Actor, ActorRequest, EpisodeSource, Response
from trimtab.rollout.workers import WorkerPool
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks
from trimtab.utils.hashing import derive_seed
from trimtab.utils.plugins import wrap_errors

_POLL_SECONDS = 0.005


class RolloutScheduler:
    """An actor answers all requests as one batch, leaving behind only episodes whose environment is
    slow. One with a `concurrency` is asked for each reply alone, so no episode waits for another.
    """

    def __init__(self, host: EnvPool, actor: Actor, scripts: dict[int, Script]) -> None:
        self._host, self._actor, self._scripts = host, actor, scripts
        self._live: set[int] = set()
        self._requests: dict[int, ActorRequest] = {}
        self._asked: dict[Future[Sequence[Response]], int] = {}
        concurrency = getattr(actor, "concurrency", None)
        self._pool = ThreadPoolExecutor(concurrency) if concurrency else None

    def run(self) -> Iterator[tuple[int, Episode]]:
        waiting = deque(self._scripts)
        while waiting or self._live:
            while waiting and len(self._live) < self._host.capacity:
                self._live.add(waiting[0])
                self._resume(waiting.popleft(), None)
            answers = self._first_answers(self._pool) if self._pool else self._next_batch()
            for place, answer in answers.items():
                if episode := self._resume(place, answer):
                    yield place, episode

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)
        for place in self._live:
            self._host.release(place)

    def _next_batch(self) -> dict[int, Any]:
        if answers := self._host.collect(can_go_on=bool(self._requests)):
            return answers
        places = sorted(self._requests)
        replies = self._actor([self._requests.pop(place) for place in places])
        return dict(zip(places, replies, strict=True))

    def _first_answers(self, pool: ThreadPoolExecutor) -> dict[int, Any]:
        for place in sorted(self._requests):
            self._asked[pool.submit(self._actor, [self._requests.pop(place)])] = place
        if not self._asked:
            return self._host.collect(can_go_on=False)
        answers = self._host.poll()
        is_host_busy = len(self._live) > len(self._asked)
        patience = 0 if answers else _POLL_SECONDS if is_host_busy else None
        done = wait(self._asked, patience, FIRST_COMPLETED).done
        return answers | {self._asked.pop(asked): asked.result()[0] for asked in done}

    def _resume(self, place: int, answer: Any) -> Episode | None:
        script = self._scripts[place]
        try:
            wanted = script.throw(answer) if isinstance(answer, Exception) else script.send(answer)
        except StopIteration as end:
            self._live.remove(place)
            self._host.release(place)
            episode: Episode = end.value
            return episode
        if isinstance(wanted, ActorRequest):
            self._requests[place] = wanted
        else:
            self._host.submit(place, wanted)
        return None


Judge = Callable[[Sequence[tuple[Task, Episode]]], list[Episode]]

EpisodeCache = MutableMapping[str, Episode]
_Slot = tuple[Task, int, int]
"""A task, its group's seed, and an episode's number in the group."""
_WORKERS = WorkerSettings()


class Rollouts(EpisodeSource):
    """Plays tasks of one environment, with one prompt format and one set of limits."""

    def __init__(
        self,
        make_env: Callable[[], Environment],
        prompt: PromptSettings,
        limits: RolloutSettings,
        workers: WorkerSettings = _WORKERS,
        rewards: Mapping[str, RewardSettings] | None = None,
        judges: Sequence[Judge] = (),
        ranks: Ranks = SINGLE_PROCESS,
    ) -> None:
        self.limits, self.ranks = limits, ranks
        self._workers, self._judges = workers, judges
        self._sessions = EnvRunnerFactory(make_env, rewards or {})
        has_functions = any(reward.function for reward in self._sessions.rewards.values())
        with temporary_env(make_env) as env, wrap_errors("Cannot read the environment's rules"):
            tools = Toolbox(env.tools()).schemas
            self.prompts = PromptBuilder(prompt, env.instructions, env.actions, tools)
            self._rules = EpisodeConfig(self.prompts, limits, env.actions, has_functions)
            self._is_inline = not workers.enabled or (env.in_process and not has_functions)

    @cached_property
    def _host(self) -> EnvPool:
        sessions = self._sessions
        return (
            InProcessEnvPool(sessions) if self._is_inline else WorkerPool(sessions, self._workers)
        )

    def clone(self) -> Self:
        """The same, for another thread to play with."""
        twin = copy.copy(self)
        vars(twin).pop("_host", None)
        twin.ranks = self.ranks.new_group()
        return twin

    def rollout(
        self,
        actor: Actor,
        tasks: Sequence[Task],
        group_size: int,
        seed: int,
        episode_cache: EpisodeCache | None = None,
    ) -> list[Group]:
        """One group per task, in order. Every draw is seeded by (seed, task, episode, turn).

        Each rank plays some groups and gets them all. A cached episode is not
        played again.
        """
        ranks, total = self.ranks, len(tasks) * group_size
        own = [*zip(tasks, _group_seeds(tasks, seed), strict=True)][ranks.rank :: ranks.size]
        slots = [(task, luck, number) for task, luck in own for number in range(group_size)]
        shares = ranks.run_and_gather(
            lambda: self._play_and_judge(actor, slots, total, episode_cache)
        )
        self._check_errors([each.error for share in shares for each in share if each.error], total)
        played = [iter(share) for share in shares]
        return [
            _group(task, list(islice(played[index % ranks.size], group_size)))
            for index, task in enumerate(tasks)
        ]

    def rollout_one(self, actor: Actor, task: Task, seed: int) -> Episode:
        (group,) = self.rollout(actor, [task], 1, seed)
        return (*group.episodes, *group.errors)[0]

    def _play_and_judge(
        self, actor: Actor, slots: list[_Slot], total: int, episode_cache: EpisodeCache | None
    ) -> list[Episode]:
        episodes = self._play_slots(
            actor, slots, total, {} if episode_cache is None else episode_cache
        )
        for judge in self._judges:
            episodes = judge([(slot[0], each) for slot, each in zip(slots, episodes, strict=True)])
            self._check_errors([each.error for each in episodes if each.error], total)
        return [weigh(episode, self._sessions.rewards) for episode in episodes]

    def _play_slots(
        self, actor: Actor, slots: list[_Slot], total: int, episode_cache: EpisodeCache
    ) -> list[Episode]:
        keys = [f"{luck}-{number}" for _, luck, number in slots]
        episodes = {
            place: known for place, key in enumerate(keys) if (known := episode_cache.get(key))
        }
        advised = getattr(actor, "follows_expert", False)
        scripts = {
            place: Play(self._rules, *slot, advised).script()
            for place, slot in enumerate(slots)
            if place not in episodes
        }
        errors: list[str] = []
        with closing(RolloutScheduler(self._host, actor, scripts)) as driver:
            for place, episode in driver.run():
                episodes[place] = episode
                if episode.error:
                    errors.append(episode.error)
                    self._check_errors(errors, total)
                else:
                    episode_cache[keys[place]] = episode
        return [episodes[place] for place in range(len(slots))]

    def _check_errors(self, errors: list[str], total: int) -> None:
        if len(errors) > self.limits.max_error_share * total:
            raise TrimtabError(
                f"At least {len(errors)} of {total} episodes broke, more than "
                f"rollout.max_error_share allows. The first error: {errors[0]}"
            )


def _group_seeds(tasks: Sequence[Task], seed: int) -> Iterator[int]:
    """A task's seed ignores its place in the list, unless the task stands there twice."""
    times: dict[str, int] = {}
    for task in tasks:
        times[task.id] = times.get(task.id, 0) + 1
        yield derive_seed(seed, task.id, times[task.id])


def _group(task: Task, episodes: list[Episode]) -> Group:
    sound = tuple(episode for episode in episodes if not episode.error)
    return Group(task, sound, tuple(episode for episode in episodes if episode.error))
