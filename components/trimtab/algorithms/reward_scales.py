"""Puts the rewards of a mixture's parts on one scale, so that no part's advantages drown another's.

Each part's rewards are divided by a statistic that grows in proportion to them. Whatever reads the
result is therefore the same if one part's rewards are all multiplied by a positive number.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import stdev

from trimtab.algorithms.settings import NEEDS_CRITIC, AdvantageSettings
from trimtab.episodes import Episode, Group, by_part, episodes_of, mean

_DECAY = 0.9
_ROUNDING = 1e-9  # Relative to the rewards' size.


def reward_scales(
    groups: Sequence[Group], settings: AdvantageSettings, previous: Mapping[str, float]
) -> dict[str, float]:
    """Returns the scale of each part in a batch. For one environment the result is empty.

    Without a critic, a scale is the root mean square of the standard deviation of returns, over
    the groups where that is not 0. A critic must predict the returns themselves, so its scale is
    their size. Both are averaged over the iterations, and a part that shows neither gets 0.

    Args:
        groups: The groups of one iteration.
        settings: Names the estimator, and gives its discount.
        previous: Each part's latest scale from earlier iterations.
    """
    scales = {}
    for name, own in by_part(groups).items():
        now = _size(own) if settings.name in NEEDS_CRITIC else _deviation(own, settings)
        before = previous.get(name, 0.0)
        averaged = math.sqrt(_DECAY * before**2 + (1 - _DECAY) * now**2)
        scales[name] = averaged if before and now else before or now
    return scales


def reward_factors(groups: Sequence[Group], scales: Mapping[str, float]) -> dict[str, float]:
    """Returns what each part's rewards are multiplied by, given its `reward_scales`."""
    # Even where all returns are equal, the rewards of single turns may differ.
    return {name: 1 / (scales[name] or _size(own) or 1.0) for name, own in by_part(groups).items()}


def multiply_rewards(groups: Sequence[Group], factors: Mapping[str, float]) -> list[Group]:
    """Returns the groups with each turn's rewards multiplied by the factor of its part, if any."""

    def multiply(episode: Episode, factor: float) -> Episode:
        turns = (
            replace(turn, rewards={name: factor * value for name, value in turn.rewards.items()})
            for turn in episode.turns
        )
        return replace(episode, turns=tuple(turns))

    return [
        replace(group, episodes=tuple(multiply(each, factor) for each in group.episodes))
        if (factor := factors.get(group.task.part))
        else group
        for group in groups
    ]


def _size(groups: Sequence[Group]) -> float:
    totals = (sum(abs(turn.reward) for turn in each.turns) for each in episodes_of(groups))
    return math.sqrt(mean(total**2 for total in totals))


def _deviation(groups: Sequence[Group], settings: AdvantageSettings) -> float:
    # GiGPO tells episodes of equal return apart by their discounted returns.
    discounts = (1.0, settings.gamma) if settings.name == "gigpo" else (1.0,)
    deviations = [
        max(stdev(_discounted(each, gamma) for each in group.episodes) for gamma in discounts)
        for group in groups
        if len(group.episodes) > 1
    ]
    least = _ROUNDING * _size(groups)
    return math.sqrt(mean(deviation**2 for deviation in deviations if deviation > least))


def _discounted(episode: Episode, gamma: float) -> float:
    return sum((gamma**index * turn.reward for index, turn in enumerate(episode.turns)), 0.0)
