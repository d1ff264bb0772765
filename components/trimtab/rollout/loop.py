"""The episode loop: many episodes at once, so that an actor can answer them in one batch."""

import copy
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import closing
from functools import cached_property
from itertools import islice
from typing import Self

from trimtab.envs.contract import Environment, inspecting
from trimtab.envs.tools import Toolbox
from trimtab.episodes import Episode, Group, Task
from trimtab.errors import TrimtabError
from trimtab.hashing import derive_seed
from trimtab.policy.prompts import PromptBuilder
from trimtab.policy.settings import PromptSettings
from trimtab.ranks import ALONE, Ranks
from trimtab.rewards.ledger import weigh
from trimtab.rewards.settings import RewardSettings
from trimtab.rollout.actor import Actor
from trimtab.rollout.driver import Driver
from trimtab.rollout.hosts import Host, InlineHost
from trimtab.rollout.script import Play, Rules
from trimtab.rollout.session import SessionFactory
from trimtab.rollout.settings import RolloutSettings, WorkerSettings
from trimtab.rollout.workers import WorkerPool
from trimtab.user_code import explaining

Judge = Callable[[Sequence[tuple[Task, Episode]]], list[Episode]]
Journal = MutableMapping[str, Episode]
_Slot = tuple[Task, int, int]
"""A task, its group's seed, and an episode's number in the group."""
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
        ranks: Ranks = ALONE,
    ) -> None:
        self.limits, self.ranks = limits, ranks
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

    def twin(self) -> Self:
        """The same, for another thread to play with."""
        twin = copy.copy(self)
        vars(twin).pop("_host", None)
        twin.ranks = self.ranks.channel()
        return twin

    def play(
        self,
        actor: Actor,
        tasks: Sequence[Task],
        group_size: int,
        seed: int,
        journal: Journal | None = None,
    ) -> list[Group]:
        """One group per task, in order. Every draw is seeded by (seed, task, episode, turn).

        Each rank plays some groups and gets them all. An episode that the `journal` holds is not
        played again.
        """
        ranks, total = self.ranks, len(tasks) * group_size
        own = [*zip(tasks, _group_seeds(tasks, seed), strict=True)][ranks.rank :: ranks.size]
        slots = [(task, luck, number) for task, luck in own for number in range(group_size)]
        shares = ranks.each(lambda: self._play_and_judge(actor, slots, total, journal))
        self._check_errors([each.error for share in shares for each in share if each.error], total)
        played = [iter(share) for share in shares]
        return [
            _group(task, list(islice(played[index % ranks.size], group_size)))
            for index, task in enumerate(tasks)
        ]

    def play_one(self, actor: Actor, task: Task, seed: int) -> Episode:
        (group,) = self.play(actor, [task], 1, seed)
        return (*group.episodes, *group.errors)[0]

    def _play_and_judge(
        self, actor: Actor, slots: list[_Slot], total: int, journal: Journal | None
    ) -> list[Episode]:
        episodes = self._play_slots(actor, slots, total, {} if journal is None else journal)
        for judge in self._judges:
            episodes = judge([(slot[0], each) for slot, each in zip(slots, episodes, strict=True)])
            self._check_errors([each.error for each in episodes if each.error], total)
        return [weigh(episode, self._sessions.rewards) for episode in episodes]

    def _play_slots(
        self, actor: Actor, slots: list[_Slot], total: int, journal: Journal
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
        with closing(Driver(self._host, actor, scripts)) as driver:
            for place, episode in driver.run():
                episodes[place] = episode
                if episode.error:
                    errors.append(episode.error)
                    self._check_errors(errors, total)
                else:
                    journal[keys[place]] = episode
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
