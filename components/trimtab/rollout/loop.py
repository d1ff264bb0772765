"""The episode loop: many episodes at once, so that an actor can answer them in one batch."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

from trimtab.envs.contract import Environment, inspecting
from trimtab.envs.tools import Toolbox
from trimtab.episodes import Episode, Group, Task
from trimtab.errors import TrimtabError
from trimtab.hashing import derive_seed
from trimtab.policy.prompts import PromptBuilder
from trimtab.policy.settings import PromptSettings
from trimtab.rewards.ledger import weigh
from trimtab.rewards.settings import RewardSettings
from trimtab.rollout.actor import Actor, Cue
from trimtab.rollout.hosts import Host, InlineHost
from trimtab.rollout.script import Play, Rules, Script
from trimtab.rollout.session import SessionFactory
from trimtab.rollout.settings import RolloutSettings, WorkerSettings
from trimtab.rollout.workers import WorkerPool
from trimtab.user_code import explaining

Judge = Callable[[Sequence[tuple[Task, Episode]]], list[Episode]]
Journal = MutableMapping[str, Episode]
_WORKERS = WorkerSettings()


class Rollouts:
    """Plays tasks of one environment, with one prompt format and one set of limits."""

    def __init__(
        self,
        make_env: Callable[[], Environment],
        prompt: PromptSettings,
        limits: RolloutSettings,
        workers: WorkerSettings = _WORKERS,
        rewards: Mapping[str, RewardSettings] | None = None,
        judges: Sequence[Judge] = (),
    ) -> None:
        self.limits = limits
        self._workers, self._judges = workers, judges
        self._sessions = SessionFactory(make_env, rewards or {})
        has_functions = any(reward.function for reward in self._sessions.rewards.values())
        with inspecting(make_env) as env, explaining("Cannot read the environment's rules"):
            tools = Toolbox(env.tools()).schemas
            self.prompts = PromptBuilder(prompt, env.instructions, env.actions, tools)
            self._rules = Rules(self.prompts, limits, env.actions, has_functions)
            self._is_inline = not workers.enabled or (env.in_process and not has_functions)

    @cached_property
    def _host(self) -> Host:
        sessions = self._sessions
        return InlineHost(sessions) if self._is_inline else WorkerPool(sessions, self._workers)

    def play(
        self,
        actor: Actor,
        tasks: Sequence[Task],
        group_size: int,
        seed: int,
        journal: Journal | None = None,
    ) -> list[Group]:
        """One group per task, in order. Every draw is seeded by (seed, task, episode, turn).

        An episode that the `journal` holds is not played again.
        """
        slots = [
            (task, luck, number)
            for task, luck in zip(tasks, _group_seeds(tasks, seed), strict=True)
            for number in range(group_size)
        ]
        episodes = self._play_slots(actor, slots, {} if journal is None else journal)
        for judge in self._judges:
            episodes = judge([(slot[0], each) for slot, each in zip(slots, episodes, strict=True)])
            self._check_errors([each.error for each in episodes if each.error], len(slots))
        episodes = [weigh(episode, self._sessions.rewards) for episode in episodes]
        return [
            _group(task, episodes[index * group_size : (index + 1) * group_size])
            for index, task in enumerate(tasks)
        ]

    def play_one(self, actor: Actor, task: Task, seed: int) -> Episode:
        (group,) = self.play(actor, [task], 1, seed)
        return (*group.episodes, *group.errors)[0]

    def _play_slots(
        self, actor: Actor, slots: list[tuple[Task, int, int]], journal: Journal
    ) -> list[Episode]:
        keys = [f"{luck}-{number}" for _, luck, number in slots]
        episodes = {place: known for place, key in enumerate(keys) if (known := journal.get(key))}
        advised = getattr(actor, "follows_expert", False)
        scripts = {
            place: Play(self._rules, *slot, advised).script()
            for place, slot in enumerate(slots)
            if place not in episodes
        }
        errors: list[str] = []
        with closing(_Driver(self._host, scripts)) as driver:
            for place, episode in driver.run(actor):
                episodes[place] = episode
                if episode.error:
                    errors.append(episode.error)
                    self._check_errors(errors, len(slots))
                else:
                    journal[keys[place]] = episode
        return [episodes[place] for place in range(len(slots))]

    def _check_errors(self, errors: list[str], total: int) -> None:
        if len(errors) > self.limits.max_error_share * total:
            raise TrimtabError(
                f"At least {len(errors)} of {total} episodes broke, more than "
                f"rollout.max_error_share allows. The first error: {errors[0]}"
            )


class _Driver:
    """Runs scripts to their end, in lockstep but for those whose environment is slow."""

    def __init__(self, host: Host, scripts: dict[int, Script]) -> None:
        self._host, self._scripts = host, scripts
        self._live: set[int] = set()
        self._cues: dict[int, Cue] = {}

    def run(self, actor: Actor) -> Iterator[tuple[int, Episode]]:
        waiting = deque(self._scripts)
        while waiting or self._live:
            while waiting and len(self._live) < self._host.capacity:
                self._live.add(waiting[0])
                self._resume(waiting.popleft(), None)
            answers = self._host.collect(can_go_on=bool(self._cues))
            if not answers:
                places = sorted(self._cues)
                replies = actor([self._cues.pop(place) for place in places])
                answers = dict(zip(places, replies, strict=True))
            for place, answer in answers.items():
                if episode := self._resume(place, answer):
                    yield place, episode

    def close(self) -> None:
        for place in self._live:
            self._host.release(place)

    def _resume(self, place: int, answer: Any) -> Episode | None:
        script = self._scripts[place]
        try:
            wanted = script.throw(answer) if isinstance(answer, Exception) else script.send(answer)
        except StopIteration as end:
            self._live.remove(place)
            self._host.release(place)
            episode: Episode = end.value
            return episode
        if isinstance(wanted, Cue):
            self._cues[place] = wanted
        else:
            self._host.submit(place, wanted)
        return None


def _group_seeds(tasks: Sequence[Task], seed: int) -> Iterator[int]:
    """A task's seed ignores its place in the list, unless the task stands there twice."""
    times: dict[str, int] = {}
    for task in tasks:
        times[task.id] = times.get(task.id, 0) + 1
        yield derive_seed(seed, task.id, times[task.id])


def _group(task: Task, episodes: list[Episode]) -> Group:
    sound = tuple(episode for episode in episodes if not episode.error)
    return Group(task, sound, tuple(episode for episode in episodes if episode.error))
