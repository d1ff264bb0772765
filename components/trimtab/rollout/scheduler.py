"""Runs many episodes at once.

`Rollouts` is the `EpisodeSource` for an `Environment`. It uses a `RolloutScheduler` to pass each
episode's requests to the actor and its calls to the environment pool.
"""

import copy
from collections import Counter, deque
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
from trimtab.rollout.episode import EpisodeConfig, EpisodeGenerator, EpisodeState, run_episode
from trimtab.rollout.rewards import apply_weights
from trimtab.rollout.settings import RewardSettings, RolloutSettings, WorkerSettings
from trimtab.rollout.source import Actor, ActorRequest, EpisodeSource, Response
from trimtab.rollout.workers import WorkerPool
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks
from trimtab.utils.hashing import derive_seed
from trimtab.utils.plugins import wrap_errors

JudgeFunction = Callable[[Sequence[tuple[Task, Episode]]], list[Episode]]
"""Returns the given episodes with a judge's rewards added."""

EpisodeCache = MutableMapping[str, Episode]
"""Finished episodes, keyed by their seed and index."""

_DEFAULT_WORKERS = WorkerSettings()
_POLL_SECONDS = 0.005


class Rollouts(EpisodeSource):
    """Runs episodes in one environment, with one prompt format and one set of limits.

    Args:
        make_env: Creates the environment for one episode.
        prompt: How prompts are built and replies are parsed.
        limits: The limits on turns, tokens and errors.
        workers: How the environment's worker processes are run.
        rewards: The weights of the named rewards, and their reward functions.
        judges: Add rewards to the finished episodes.
        ranks: The processes that divide the groups among them.
    """

    def __init__(
        self,
        make_env: Callable[[], Environment],
        prompt: PromptSettings,
        limits: RolloutSettings,
        workers: WorkerSettings = _DEFAULT_WORKERS,
        rewards: Mapping[str, RewardSettings] | None = None,
        judges: Sequence[JudgeFunction] = (),
        ranks: Ranks = SINGLE_PROCESS,
    ) -> None:
        self.limits, self.ranks = limits, ranks
        self._workers, self._judges = workers, judges
        self._factory = EnvRunnerFactory(make_env, rewards or {})
        has_functions = any(reward.function for reward in self._factory.rewards.values())
        with temporary_env(make_env) as env, wrap_errors("Cannot read the environment's rules"):
            tools = Toolbox(env.tools()).schemas
            self.prompts = PromptBuilder(prompt, env.instructions, env.actions, tools)
            self._config = EpisodeConfig(self.prompts, limits, env.actions, has_functions)
            self._in_process = not workers.enabled or (env.in_process and not has_functions)

    @cached_property
    def _env_pool(self) -> EnvPool:
        if self._in_process:
            return InProcessEnvPool(self._factory)
        return WorkerPool(self._factory, self._workers)

    def clone(self) -> Self:
        """Returns a copy with its own environment pool and process group, for another thread."""
        clone = copy.copy(self)
        vars(clone).pop("_env_pool", None)
        clone.ranks = self.ranks.new_group()
        return clone

    def rollout(
        self,
        actor: Actor,
        tasks: Sequence[Task],
        group_size: int,
        seed: int,
        episode_cache: EpisodeCache | None = None,
    ) -> list[Group]:
        """Runs `group_size` episodes of each task, and returns one group per task, in order.

        Each rank runs some of the groups, and every rank returns all of them.

        Args:
            actor: Produces the replies.
            tasks: The tasks to run. One may appear more than once.
            group_size: The number of episodes for each task.
            seed: Seeds each reply, together with its task, episode index and turn.
            episode_cache: Stores each finished episode. One that it holds is not run again.
        """
        ranks, total = self.ranks, len(tasks) * group_size
        own_groups = initial_states(tasks, group_size, seed)[ranks.rank :: ranks.size]
        states = [state for group in own_groups for state in group]
        by_rank = ranks.run_and_gather(lambda: self._run(actor, states, total, episode_cache))
        self._check_errors([each.error for own in by_rank for each in own if each.error], total)
        remaining = [iter(episodes) for episodes in by_rank]
        return [
            _to_group(task, list(islice(remaining[index % ranks.size], group_size)))
            for index, task in enumerate(tasks)
        ]

    def rollout_one(self, actor: Actor, task: Task, seed: int) -> Episode:
        """Runs one episode of a task."""
        (group,) = self.rollout(actor, [task], 1, seed)
        return (*group.episodes, *group.errors)[0]

    def rollout_from(self, actor: Actor, states: Sequence[EpisodeState]) -> list[Episode]:
        """Continues each state to the end of its episode, on this rank alone.

        Args:
            actor: Produces the replies that follow each state's turns.
            states: The states to start from. Take one from `initial_states`, and set its `turns`
                to the first turns of the episode that it produced. Give each branch of one prefix
                its own `index`.

        Returns:
            One whole episode for each state, in order, including any that ended in an error.
        """
        return self._run(actor, states, len(states))

    def _run(
        self,
        actor: Actor,
        states: Sequence[EpisodeState],
        total: int,
        cache: EpisodeCache | None = None,
    ) -> list[Episode]:
        """Runs, judges and weights episodes. `total` counts the episodes of all ranks."""
        episodes = self._run_episodes(actor, states, total, {} if cache is None else cache)
        tasks = [state.task for state in states]
        for judge in self._judges:
            episodes = judge(list(zip(tasks, episodes, strict=True)))
            self._check_errors([each.error for each in episodes if each.error], total)
        return [apply_weights(episode, self._factory.rewards) for episode in episodes]

    def _run_episodes(
        self, actor: Actor, states: Sequence[EpisodeState], total: int, cache: EpisodeCache
    ) -> list[Episode]:
        keys = [f"{state.seed}-{state.index}" for state in states]
        episodes = {slot: cached for slot, key in enumerate(keys) if (cached := cache.get(key))}
        generators = {
            slot: run_episode(self._config, state, actor.follows_expert)
            for slot, state in enumerate(states)
            if slot not in episodes
        }
        errors: list[str] = []
        with closing(RolloutScheduler(self._env_pool, actor, generators)) as scheduler:
            for slot, episode in scheduler.run():
                episodes[slot] = episode
                if episode.error:
                    errors.append(episode.error)
                    self._check_errors(errors, total)
                else:
                    cache[keys[slot]] = episode
        return [episodes[slot] for slot in range(len(states))]

    def _check_errors(self, errors: list[str], total: int) -> None:
        if len(errors) > self.limits.max_error_share * total:
            raise TrimtabError(
                f"At least {len(errors)} of {total} episodes ended in an error, more than "
                f"rollout.max_error_share allows. The first error: {errors[0]}"
            )


def initial_states(tasks: Sequence[Task], group_size: int, seed: int) -> list[list[EpisodeState]]:
    """Returns the states that `Rollouts.rollout` starts from: `group_size` for each task.

    A group's seed depends on its task and on how often that task has appeared before, but not on
    its position in the list.
    """
    occurrences, groups = Counter[str](), []
    for task in tasks:
        occurrences[task.id] += 1
        group_seed = derive_seed(seed, task.id, occurrences[task.id])
        groups.append([EpisodeState(task, group_seed, index) for index in range(group_size)])
    return groups


def _to_group(task: Task, episodes: list[Episode]) -> Group:
    finished = tuple(episode for episode in episodes if not episode.error)
    return Group(task, finished, tuple(episode for episode in episodes if episode.error))


class RolloutScheduler:
    """Advances episode generators by answering their environment calls and actor requests.

    An actor normally gets the requests of all episodes as one batch, without those whose
    environment is slow. An actor with a `concurrency` gets each request in a thread of its own, so
    no episode waits for another.

    Args:
        env_pool: Runs the environment calls.
        actor: Answers the requests.
        generators: The episodes to run, by slot. A slot is any integer that identifies one.
    """

    def __init__(
        self, env_pool: EnvPool, actor: Actor, generators: Mapping[int, EpisodeGenerator]
    ) -> None:
        self._env_pool, self._actor, self._generators = env_pool, actor, generators
        self._running: set[int] = set()
        self._requests: dict[int, ActorRequest] = {}
        self._in_flight: dict[Future[Sequence[Response]], int] = {}
        self._threads = ThreadPoolExecutor(actor.concurrency) if actor.concurrency else None

    def run(self) -> Iterator[tuple[int, Episode]]:
        """Yields each episode with its slot as soon as it ends."""
        waiting = deque(self._generators)
        while waiting or self._running:
            while waiting and len(self._running) < self._env_pool.capacity:
                self._running.add(waiting[0])
                self._resume(waiting.popleft(), None)
            results = self._next_completed(self._threads) if self._threads else self._next_batch()
            for slot, result in results.items():
                if episode := self._resume(slot, result):
                    yield slot, episode

    def close(self) -> None:
        """Abandons the episodes that are still running."""
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
        for slot in self._running:
            self._env_pool.release(slot)

    def _next_batch(self) -> dict[int, Any]:
        if results := self._env_pool.collect(skip_slow=bool(self._requests)):
            return results
        slots = sorted(self._requests)
        responses = self._actor([self._requests.pop(slot) for slot in slots])
        return dict(zip(slots, responses, strict=True))

    def _next_completed(self, threads: ThreadPoolExecutor) -> dict[int, Any]:
        for slot in sorted(self._requests):
            self._in_flight[threads.submit(self._actor, [self._requests.pop(slot)])] = slot
        if not self._in_flight:
            return self._env_pool.collect(skip_slow=False)
        results = self._env_pool.poll()
        has_env_calls = len(self._running) > len(self._in_flight)
        timeout = 0 if results else _POLL_SECONDS if has_env_calls else None
        done = wait(self._in_flight, timeout, FIRST_COMPLETED).done
        return results | {self._in_flight.pop(future): future.result()[0] for future in done}

    def _resume(self, slot: int, result: Any) -> Episode | None:
        generator = self._generators[slot]
        try:
            is_error = isinstance(result, Exception)
            request = generator.throw(result) if is_error else generator.send(result)
        except StopIteration as stop:
            self._running.remove(slot)
            self._env_pool.release(slot)
            episode: Episode = stop.value
            return episode
        if isinstance(request, ActorRequest):
            self._requests[slot] = request
        else:
            self._env_pool.submit(slot, request)
        return None
