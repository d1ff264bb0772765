"""What every built-in `EpisodeSource` does alike: seeds, ranks, judges, weights and errors."""

import copy
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Generator, Mapping, MutableMapping, Sequence
from contextlib import closing
from itertools import islice
from typing import Self

from trimtab.chat.prompts import PromptBuilder
from trimtab.episodes import Episode, Group, Task
from trimtab.errors import TrimtabError
from trimtab.rollout.episode import EpisodeState
from trimtab.rollout.rewards import apply_weights
from trimtab.rollout.settings import RewardSettings, RolloutSettings
from trimtab.rollout.source import Actor, EpisodeSource
from trimtab.utils.distributed import Ranks
from trimtab.utils.hashing import derive_seed

JudgeFunction = Callable[[Sequence[tuple[Task, Episode]]], list[Episode]]
"""Returns the given episodes with a judge's rewards added."""

EpisodeCache = MutableMapping[str, Episode]
"""Finished episodes, keyed by their seed and index."""


class GroupRollouts(EpisodeSource):
    """Turns tasks into groups of scored episodes. A subclass plays the episodes.

    Args:
        limits: The limits on turns, tokens and errors.
        rewards: The weights of the named rewards.
        judges: Add rewards to the finished episodes.
        ranks: The processes that divide the groups among them.
    """

    prompts: PromptBuilder
    """The reply format, and the system message and tools that every prompt has."""

    def __init__(
        self,
        limits: RolloutSettings,
        rewards: Mapping[str, RewardSettings],
        judges: Sequence[JudgeFunction],
        ranks: Ranks,
    ) -> None:
        self.limits, self.ranks, self._rewards, self._judges = limits, ranks, rewards, judges

    @abstractmethod
    def load_code(self) -> None:
        """Loads the user's code, and raises a SettingsError if that fails."""

    @abstractmethod
    def _play(
        self, actor: Actor, states: Mapping[int, EpisodeState]
    ) -> Generator[tuple[int, Episode]]:
        """Yields each episode with its slot as soon as it ends. Its rewards are unweighted."""

    def clone(self) -> Self:
        """Returns a copy with its own workers and process group, for another thread."""
        clone = copy.copy(self)
        clone.ranks = self.ranks.new_group()
        return clone

    def rollout(
        self,
        actor: Actor,
        tasks: Sequence[Task],
        group_size: int,
        seed: int,
        episode_cache: EpisodeCache | None = None,
        out_of: int = 0,
    ) -> list[Group]:
        """Runs `group_size` episodes of each task, and returns one group per task, in order.

        Each rank runs some of the groups, and every rank returns all of them.

        Args:
            actor: Produces the replies.
            tasks: The tasks to run. One may appear more than once.
            group_size: The number of episodes for each task.
            seed: Seeds each reply, together with its task, episode index and turn.
            episode_cache: Stores each finished episode. One that it holds is not run again.
            out_of: The number of episodes that `max_error_share` applies to, if these are fewer.
                Otherwise one error would stop a run in a short batch, such as a list's last.
        """
        ranks, total = self.ranks, max(len(tasks) * group_size, out_of)
        own_groups = initial_states(tasks, group_size, seed)[ranks.rank :: ranks.size]
        states = [state for group in own_groups for state in group]
        by_rank = ranks.run_and_gather(lambda: self._run(actor, states, total, episode_cache))
        self._check_errors([episode for own in by_rank for episode in own], total)
        remaining = [iter(episodes) for episodes in by_rank]
        return [
            _to_group(task, list(islice(remaining[index % ranks.size], group_size)))
            for index, task in enumerate(tasks)
        ]

    def rollout_one(self, actor: Actor, task: Task, seed: int) -> Episode:
        """Runs one episode of a task."""
        (group,) = self.rollout(actor, [task], 1, seed)
        return (*group.episodes, *group.errors)[0]

    def _run(
        self,
        actor: Actor,
        states: Sequence[EpisodeState],
        total: int,
        cache: EpisodeCache | None = None,
    ) -> list[Episode]:
        """Runs, judges and weights episodes. `total` counts the episodes of all ranks."""
        episodes = self._run_episodes(actor, states, total, {} if cache is None else cache)
        return self._score([state.task for state in states], episodes, total)

    def _score(self, tasks: Sequence[Task], episodes: list[Episode], total: int) -> list[Episode]:
        for judge in self._judges:
            episodes = judge(list(zip(tasks, episodes, strict=True)))
            self._check_errors(episodes, total)
        return [apply_weights(episode, self._rewards) for episode in episodes]

    def _run_episodes(
        self, actor: Actor, states: Sequence[EpisodeState], total: int, cache: EpisodeCache
    ) -> list[Episode]:
        keys = [f"{state.seed}-{state.index}" for state in states]
        episodes = {slot: cached for slot, key in enumerate(keys) if (cached := cache.get(key))}
        to_play = {slot: state for slot, state in enumerate(states) if slot not in episodes}
        errors: list[Episode] = []
        with closing(self._play(actor, to_play)) as played:
            for slot, episode in played:
                episodes[slot] = episode
                if episode.is_error:
                    errors.append(episode)
                    self._check_errors(errors, total)
                else:
                    cache[keys[slot]] = episode
        return [episodes[slot] for slot in range(len(states))]

    def _check_errors(self, episodes: Sequence[Episode], total: int) -> None:
        errors = [episode for episode in episodes if episode.is_error]
        if len(errors) > self.limits.max_error_share * total:
            raise TrimtabError(
                f"At least {len(errors)} of {total} episodes ended in an error, more than "
                f"rollout.max_error_share allows. {describe_first_error(errors)}"
            )


def rollout_out_of(
    source: EpisodeSource,
    actor: Actor,
    tasks: Sequence[Task],
    group_size: int,
    seed: int,
    out_of: int,
) -> list[Group]:
    """Calls `source.rollout`, and passes `out_of` to a source that limits its errors."""
    if isinstance(source, GroupRollouts):
        return source.rollout(actor, tasks, group_size, seed, out_of=out_of)
    return source.rollout(actor, tasks, group_size, seed)


def describe_first_error(errors: Sequence[Episode]) -> str:
    return f"The first error: {errors[0].error} (task {errors[0].task_id})"


def initial_states(tasks: Sequence[Task], group_size: int, seed: int) -> list[list[EpisodeState]]:
    """Returns the states that `GroupRollouts.rollout` starts from: `group_size` for each task.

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
    finished = tuple(episode for episode in episodes if not episode.is_error)
    return Group(task, finished, tuple(episode for episode in episodes if episode.is_error))
