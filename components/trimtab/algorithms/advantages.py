"""Credit without a critic. Each function gives one value per turn of a group, in episode order."""

from collections.abc import Callable, Sequence
from difflib import SequenceMatcher

import numpy as np
from numpy.typing import NDArray

from trimtab.algorithms.settings import AdvantageSettings, Norm
from trimtab.episodes import Episode, Group, episodes_of, turns_of
from trimtab.errors import SettingsError
from trimtab.utils import plugins

Values = NDArray[np.float64]
Costs = Values | float
"""What each turn pays beside the format penalty: its KL, where that is in the reward."""

_EPSILON = 1e-6


def normalise(values: Values, norm: Norm) -> Values:
    """Exactly 0 for a lone or constant sample, whose rounding error must not be scaled up."""
    if len(values) < 2 or (deviation := float(values.std(ddof=1))) <= _EPSILON:
        return np.zeros_like(values)
    scale = deviation + _EPSILON if norm == "mean_std" else 1.0
    return np.asarray((values - float(values.mean())) / scale)


def _penalties(episodes: Sequence[Episode], settings: AdvantageSettings, costs: Costs) -> Values:
    invalid = np.array([not turn.valid for turn in turns_of(episodes)], dtype=np.float64)
    return settings.format_penalty * invalid + costs


def episode_scores(
    episodes: Sequence[Episode], settings: AdvantageSettings, costs: Costs = 0.0
) -> Values:
    """Each episode's return, less all its penalties."""
    owners = np.arange(len(episodes)).repeat([len(episode.turns) for episode in episodes])
    owed = np.bincount(owners, _penalties(episodes, settings, costs), len(episodes))
    return np.array([episode.total_reward for episode in episodes], dtype=np.float64) - owed


def grpo(episodes: Sequence[Episode], settings: AdvantageSettings, costs: Costs = 0.0) -> Values:
    """How much better each turn's episode did than the rest of its group."""
    lengths = [len(episode.turns) for episode in episodes]
    if settings.stats_over == "episode":
        return normalise(episode_scores(episodes, settings, costs), settings.norm).repeat(lengths)
    returns = np.array([episode.total_reward for episode in episodes], dtype=np.float64)
    return normalise(returns.repeat(lengths) - _penalties(episodes, settings, costs), settings.norm)


def step_returns(
    episodes: Sequence[Episode], settings: AdvantageSettings, costs: Costs = 0.0
) -> Values:
    """The discounted reward from each turn on. A penalty stays on its own turn."""
    returns: list[float] = []
    for episode in reversed(episodes):
        ahead = 0.0
        for turn in reversed(episode.turns):
            ahead = turn.reward + settings.gamma * ahead
            returns.append(ahead)
    return np.array(returns[::-1], dtype=np.float64) - _penalties(episodes, settings, costs)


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


def step_advantages(
    episodes: Sequence[Episode], settings: AdvantageSettings, costs: Costs = 0.0
) -> Values:
    """How much better each turn did than the other turns that acted on the same state."""
    returns = step_returns(episodes, settings, costs)
    advantages = np.zeros_like(returns)
    for members in step_groups(episodes, settings.similarity):
        advantages[members] = normalise(returns[members], settings.norm)
    return advantages


def gigpo(episodes: Sequence[Episode], settings: AdvantageSettings, costs: Costs = 0.0) -> Values:
    """Group-in-group: the episode's credit plus the step's."""
    of_steps = step_advantages(episodes, settings, costs)
    return grpo(episodes, settings, costs) + settings.omega * of_steps


def modulate_by_entropy(
    credit: Values, entropies: Values, episodes: Sequence[Episode], settings: AdvantageSettings
) -> Values:
    """EMPG, over the whole batch. An untrained turn, whose entropy is NaN, enters no mean."""
    doubt = entropies - np.nanmin(entropies)
    doubt /= np.nanmax(doubt) + 1e-8
    confidence = np.exp(-settings.k * doubt)
    has_next = np.array([left > 0 for each in episodes for left in range(len(each.turns))[::-1]])
    clarity = np.where(has_next, np.exp(-settings.k_next * np.roll(doubt, -1)), 0.0)
    weighted = confidence / (np.nanmean(confidence) + 1e-8) * credit + settings.zeta * clarity
    return np.asarray(weighted - np.nanmean(weighted))


ESTIMATORS: dict[str, Callable[[Sequence[Episode], AdvantageSettings, Costs], Values]] = {
    "grpo": grpo,
    "gigpo": gigpo,
    "empg": grpo,  # Which batch_advantages then modulates.
}


def group_advantages(
    episodes: Sequence[Episode], settings: AdvantageSettings, costs: Costs = 0.0
) -> Values:
    if settings.name in ESTIMATORS:
        return ESTIMATORS[settings.name](episodes, settings, costs)
    with plugins.wrap_errors(f"{settings.name} failed"):
        values = np.array(plugins.load(settings.name)(episodes, settings), dtype=np.float64)
    if values.shape != (len(turns_of(episodes)),) or not np.isfinite(values).all():
        raise SettingsError(f"{settings.name} should give one finite number for each turn.")
    return values


def batch_advantages(
    groups: Sequence[Group], settings: AdvantageSettings, entropies: Values, costs: Values
) -> Values:
    """One value for each turn of each group, as `entropies` and `costs` have."""
    ends = np.cumsum([len(turns_of(group.episodes)) for group in groups])
    parts = zip(groups, np.split(costs, ends[:-1]), strict=True)
    credit = np.concatenate(
        [group_advantages(group.episodes, settings, own) for group, own in parts if len(own)]
    )
    if settings.name != "empg":
        return credit
    return modulate_by_entropy(credit, entropies, episodes_of(groups), settings)
