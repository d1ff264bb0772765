"""Decides which tasks to roll out, and from which prefixes."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from trimtab.algorithms.filters import is_flat
from trimtab.episodes import Episode, Group, Task
from trimtab.rollout.groups import initial_states
from trimtab.rollout.scheduler import Rollouts
from trimtab.rollout.source import Actor


def choose_tasks(
    task_at: Callable[[int], Task], cursor: int, count: int, streaks: Mapping[str, int], seed: int
) -> tuple[list[Task], int]:
    """Returns the next tasks that are not skipped, and the cursor after them."""
    rng, chosen = random.Random(seed), list[Task]()
    while len(chosen) < count:
        task, cursor = task_at(cursor), cursor + 1
        if rng.random() < max(0.5 ** streaks.get(task.id, 0), 0.01):
            chosen.append(task)
    return chosen, cursor


def extend_streaks(streaks: Mapping[str, int], groups: Sequence[Group]) -> dict[str, int]:
    """Returns the streaks of flat groups after these groups."""
    return {**streaks, **{g.task.id: is_flat(g) * (streaks.get(g.task.id, 0) + 1) for g in groups}}


def continue_episodes(
    source: Rollouts, actor: Actor, starts: Sequence[tuple[Task, Episode]], seed: int
) -> list[Episode]:
    """Continues each episode from one of its first four turns. The prefix is not trained again."""
    rng, states = random.Random(seed), []
    firsts = initial_states([task for task, _ in starts], 1, seed)
    for (state,), (_, episode) in zip(firsts, starts, strict=True):
        prefix = episode.turns[: rng.randrange(max(min(len(episode.turns), 4), 1))]
        states.append(replace(state, turns=tuple(replace(turn, train=False) for turn in prefix)))
    return source.rollout_from(actor, states)


def branch(source: Rollouts, actor: Actor, groups: Sequence[Group], seed: int) -> list[Group]:
    """Doubles each group, with one continuation of each of its episodes."""
    starts = [(group.task, episode) for group in groups for episode in group.episodes]
    new = iter(continue_episodes(source, actor, starts, seed))
    return [replace(g, episodes=(*g.episodes, *[next(new) for _ in g.episodes])) for g in groups]
