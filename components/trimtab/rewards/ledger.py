"""Adds named rewards to an episode, and weighs them."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, SupportsFloat

from trimtab import user_code
from trimtab.episodes import Episode, Task
from trimtab.errors import EpisodeError
from trimtab.rewards.settings import RewardSettings

Payments = Mapping[str, Sequence[float]]
"""By name, what the episode's last turns earned: one value for each turn, or one for the last."""


def as_reward(name: str, value: Any) -> float:
    if not isinstance(value, SupportsFloat) or not math.isfinite(value):
        raise EpisodeError(f"the reward '{name}' is {value!r}, and should be a finite number")
    return float(value)


def call_functions(rewards: Mapping[str, RewardSettings], task: Task, episode: Episode) -> Payments:
    return {
        name: [
            as_reward(name, user_code.load(reward.function)(task, subject))
            for subject in (episode.turns if reward.per == "turn" else [episode])
        ]
        for name, reward in rewards.items()
        if reward.function
    }


def pay(episode: Episode, payments: Payments) -> Episode:
    turns = list(episode.turns)
    for name, values in payments.items():
        for at, value in enumerate(values, start=len(turns) - len(values)):
            turns[at] = replace(turns[at], rewards={**turns[at].rewards, name: value})
    return replace(episode, turns=tuple(turns))


def weigh(episode: Episode, rewards: Mapping[str, RewardSettings]) -> Episode:
    """Weighs each turn's rewards, and keeps each name's plain sum for the logs."""
    parts: defaultdict[str, float] = defaultdict(float)
    for turn in episode.turns:
        for name, value in turn.rewards.items():
            parts[name] += value
    weights = {name: reward.weight for name, reward in rewards.items()}
    turns = tuple(
        replace(turn, rewards={k: v * weights.get(k, 1.0) for k, v in turn.rewards.items()})
        for turn in (episode.turns if weights else ())
    )
    return replace(episode, turns=turns or episode.turns, reward_parts=dict(parts))
