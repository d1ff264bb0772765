"""Rolls out a fixed list of tasks and summarises the results."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import comb
from statistics import fmean
from typing import Any

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.episodes import Episode, Group, Task, by_part, episodes_of, reward_parts, valid_share
from trimtab.errors import TrimtabError
from trimtab.evaluation.intervals import paired_interval, success_interval
from trimtab.rollout.groups import rollout_out_of
from trimtab.rollout.source import Actor, EpisodeSource

_EPISODES_AT_ONCE = 256


@dataclass(frozen=True)
class Results:
    """Holds the episodes of an evaluation, as one group per task."""

    groups: list[Group]

    @property
    def episodes(self) -> list[Episode]:
        return episodes_of(self.groups)

    @property
    def by_task(self) -> dict[str, float]:
        """Returns each task's success rate, leaving out tasks whose episodes all raised."""
        return {
            group.task.id: fmean(episode.success for episode in group.episodes)
            for group in self.groups
            if group.episodes
        }

    @property
    def types(self) -> dict[str, str]:
        tasks = (group.task for group in self.groups)
        return {task.id: task.type for task in tasks if task.type is not None}

    @property
    def by_env(self) -> dict[str, "Results"]:
        """Returns the results on each part of a mixture in which any episode finished."""
        return {
            name: Results([replace(group, task=group.task.alone) for group in groups])
            for name, groups in by_part(self.groups).items()
            if episodes_of(groups)
        }

    @property
    def success(self) -> float:
        return fmean(self.by_task.values())

    def summary(self) -> dict[str, Any]:
        """Returns the figures that `evaluation.json` stores for one model."""
        episodes = self.episodes
        by_env = {name: part.summary() for name, part in self.by_env.items()}
        return {
            **_success_of(list(self.by_task.values())),
            "valid_format": valid_share(episodes),
            "score": fmean(episode.score for episode in episodes),
            "pass_at_k": self._pass_at_k(),
            "by_type": self._by_type(),
            "rewards": reward_parts(episodes),
            "turns": fmean(len(episode.turns) for episode in episodes),
            "errors": sum(len(group.errors) for group in self.groups),
            "stop_reasons": dict(Counter(episode.stop_reason.value for episode in episodes)),
            **({"by_env": by_env} if by_env else {}),
        }

    def _pass_at_k(self) -> dict[str, float]:
        """Returns pass@k for powers of two and the largest k, over tasks with k episodes."""
        wins = [[episode.success for episode in group.episodes] for group in self.groups]
        most = max(map(len, wins))
        return {
            str(k): fmean(
                pass_at_k(len(outcomes), sum(outcomes), k)
                for outcomes in wins
                if len(outcomes) >= k
            )
            for k in sorted({most, *(2**power for power in range(most.bit_length()))})
        }

    def _by_type(self) -> dict[str, dict[str, float]]:
        by_task, shares = self.by_task, defaultdict[str, list[float]](list)
        for task, kind in self.types.items():
            if task in by_task:
                shares[kind].append(by_task[task])
        return {name: _success_of(shares[name]) for name in sorted(shares)}

    def gain_over(self, other: "Results") -> dict[str, Any]:
        """Returns the difference in success and its 95% interval, paired by task."""
        mine, theirs = self.by_task, other.by_task
        difference, low, high = paired_interval(
            [mine[id] - theirs[id] for id in mine if id in theirs]
        )
        others = other.by_env
        by_env = {name: part.gain_over(others[name]) for name, part in self.by_env.items()}
        gain = {"difference": difference, "low": low, "high": high}
        return gain | ({"by_env": by_env} if by_env else {})


def _success_of(shares: list[float]) -> dict[str, float]:
    success, low, high = success_interval(shares)
    return {"success": success, "low": low, "high": high, "tasks": len(shares)}


def pass_at_k(episodes: int, wins: int, k: int) -> float:
    """Returns the chance that k of the episodes, drawn without replacement, include a win."""
    return 1 - comb(episodes - wins, k) / comb(episodes, k)


def evaluate(
    source: EpisodeSource,
    actor: Actor,
    tasks: Sequence[Task],
    episodes_per_task: int,
    seed: int,
    label: str = "evaluate",
    callback: Callback = NO_CALLBACK,
) -> Results:
    """Rolls out every task, and returns the results.

    Args:
        source: Produces the episodes.
        actor: Produces the replies.
        tasks: The tasks to evaluate on.
        episodes_per_task: The number of episodes for each task.
        seed: Models evaluated with the same seed get the same environment seeds, which reduces
            the variance of a paired comparison.
        label: Names the progress bar.
        callback: Receives the progress.
    """
    groups: list[Group] = []
    at_once = max(1, _EPISODES_AT_ONCE // episodes_per_task)
    full_batch = min(at_once, len(tasks)) * episodes_per_task
    callback.on_progress(label, 0, len(tasks))
    for start in range(0, len(tasks), at_once):
        batch = tasks[start : start + at_once]
        groups += rollout_out_of(source, actor, batch, episodes_per_task, seed, full_batch)
        callback.on_progress(label, len(groups), len(tasks))
    for name, own in (by_part(groups) or {"": groups}).items():
        if not episodes_of(own):
            failed = f"The part '{name}'" if name else "The environment"
            raise TrimtabError(f"{failed} failed in every episode: {own[0].errors[0].error}")
    return Results(groups)
