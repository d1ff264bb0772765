"""Credit without a critic. Each function gives one value per turn of a group, in episode order."""

from collections.abc import Callable, Sequence
from difflib import SequenceMatcher

import numpy as np
from numpy.typing import NDArray

from trimtab.algorithms.settings import AdvantageSettings, Norm
from trimtab.episodes import Episode, turns_of

Values = NDArray[np.float64]

_EPSILON = 1e-6


def normalise(values: Values, norm: Norm) -> Values:
    """Exactly 0 for a lone or constant sample, whose rounding error must not be scaled up."""
    if len(values) < 2 or (deviation := float(values.std(ddof=1))) <= _EPSILON:
        return np.zeros_like(values)
    scale = deviation + _EPSILON if norm == "mean_std" else 1.0
    return np.asarray((values - float(values.mean())) / scale)


def _penalties(episodes: Sequence[Episode], settings: AdvantageSettings) -> Values:
    return settings.format_penalty * np.array([not turn.valid for turn in turns_of(episodes)])


def grpo(episodes: Sequence[Episode], settings: AdvantageSettings) -> Values:
    """How much better each turn's episode did than the rest of its group."""
    lengths = [len(episode.turns) for episode in episodes]
    returns = np.array([episode.total_reward for episode in episodes], dtype=np.float64)
    if settings.stats_over == "turn":
        return normalise(returns.repeat(lengths) - _penalties(episodes, settings), settings.norm)
    penalties = np.array([_penalties([episode], settings).sum() for episode in episodes])
    return normalise(returns - penalties, settings.norm).repeat(lengths)


def step_returns(episodes: Sequence[Episode], settings: AdvantageSettings) -> Values:
    """The discounted reward from each turn on. A penalty stays on its own turn."""
    returns: list[float] = []
    for episode in reversed(episodes):
        ahead = 0.0
        for turn in reversed(episode.turns):
            ahead = turn.reward + settings.gamma * ahead
            returns.append(ahead)
    return np.array(returns[::-1], dtype=np.float64) - _penalties(episodes, settings)


def step_groups(episodes: Sequence[Episode], similarity: float | None) -> list[list[int]]:
    """The indices of the turns that acted on each state, in order of first appearance."""
    members: dict[str, list[int]] = {}
    for index, turn in enumerate(turns_of(episodes)):
        key = turn.state_key
        if similarity is not None:
            alike = (
                first
                for first in members
                if SequenceMatcher(None, turn.state_key, first).ratio() >= similarity
            )
            key = next(alike, key)
        members.setdefault(key, []).append(index)
    return list(members.values())


def step_advantages(episodes: Sequence[Episode], settings: AdvantageSettings) -> Values:
    """How much better each turn did than the other turns that acted on the same state."""
    returns = step_returns(episodes, settings)
    advantages = np.zeros_like(returns)
    for members in step_groups(episodes, settings.similarity):
        advantages[members] = normalise(returns[members], settings.norm)
    return advantages


def gigpo(episodes: Sequence[Episode], settings: AdvantageSettings) -> Values:
    """Group-in-group: the episode's credit plus the step's."""
    return grpo(episodes, settings) + settings.omega * step_advantages(episodes, settings)


ESTIMATORS: dict[str, Callable[[Sequence[Episode], AdvantageSettings], Values]] = {
    "grpo": grpo,
    "gigpo": gigpo,
}


def group_advantages(episodes: Sequence[Episode], settings: AdvantageSettings) -> Values:
    return ESTIMATORS[settings.name](episodes, settings)
