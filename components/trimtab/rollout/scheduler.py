"""Runs many episodes at once.

`Rollouts` is the `EpisodeSource` for an `Environment`. It uses a `RolloutScheduler` to pass each
episode's requests to the actor and its calls to the environment pool.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from functools import cached_property
from typing import Any, Self

from trimtab.chat.prompts import PromptBuilder
from trimtab.chat.settings import PromptSettings
from trimtab.envs.contract import Environment, temporary_env
from trimtab.envs.tools import Toolbox
from trimtab.episodes import Episode
from trimtab.rollout.env_runner import EnvPool, EnvRunnerFactory, InProcessEnvPool
from trimtab.rollout.episode import EpisodeConfig, EpisodeGenerator, EpisodeState, run_episode
from trimtab.rollout.groups import GroupRollouts, JudgeFunction
from trimtab.rollout.settings import RewardSettings, RolloutSettings, WorkerSettings
from trimtab.rollout.source import Actor, ActorRequest, Response
from trimtab.rollout.workers import WorkerPool
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks
from trimtab.utils.plugins import wrap_errors

_DEFAULT_WORKERS = WorkerSettings()
_POLL_SECONDS = 0.005


class Rollouts(GroupRollouts):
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
        super().__init__(limits, rewards or {}, judges, ranks)
        self._workers, self._factory = workers, EnvRunnerFactory(make_env, rewards or {})
        has_functions = any(reward.function for reward in self._factory.rewards.values())
        with temporary_env(make_env) as env, wrap_errors("Cannot read the environment's rules"):
            tools = Toolbox(env.tools()).schemas
            self.prompts = PromptBuilder(prompt, env.instructions, env.actions, tools)
            self.config = EpisodeConfig(self.prompts, limits, env.actions, has_functions)
            self._in_process = not workers.enabled or (env.in_process and not has_functions)

    @cached_property
    def env_pool(self) -> EnvPool:
        if self._in_process:
            return InProcessEnvPool(self._factory)
        return WorkerPool(self._factory, self._workers)

    def load_code(self) -> None:
        self._factory.prepare()

    def clone(self) -> Self:
        clone = super().clone()
        vars(clone).pop("env_pool", None)
        return clone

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

    def _play(
        self, actor: Actor, states: Mapping[int, EpisodeState]
    ) -> Generator[tuple[int, Episode]]:
        generators = {
            slot: run_episode(self.config, state, actor.follows_expert)
            for slot, state in states.items()
        }
        with closing(RolloutScheduler(self.env_pool, actor, generators)) as scheduler:
            yield from scheduler.run()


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
