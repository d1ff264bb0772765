"""Advantage estimators that need no critic: GRPO, GiGPO, graph credit and EMPG.

Unless its docstring says otherwise, a function here takes the episodes of one group and returns a
float64 array of shape [turns], with the turns of the first episode first.
"""

from collections.abc import Callable, Sequence
from difflib import SequenceMatcher

import numpy as np
from numpy.typing import NDArray

from trimtab.algorithms.settings import AdvantageSettings, Norm
from trimtab.episodes import Episode, Group, episodes_of, turns_of
from trimtab.errors import SettingsError
from trimtab.utils import plugins

Values = NDArray[np.float64]
KlPenalties = Values | float
"""Each turn's KL penalty, [turns]. It is 0 unless `kl.placement` is `reward`."""

_EPSILON = 1e-6
_MIN_VALUE = 0.01  # Keeps the logarithm finite for a state from which no episode won.


def normalise(values: Values, norm: Norm) -> Values:
    """Subtracts the mean and, with `mean_std`, divides by the sample standard deviation.

    A single or constant sample gives exactly 0, so that its rounding error is not scaled up.
    """
    if len(values) < 2 or (deviation := float(values.std(ddof=1))) <= _EPSILON:
        return np.zeros_like(values)
    scale = deviation + _EPSILON if norm == "mean_std" else 1.0
    return np.asarray((values - float(values.mean())) / scale)


def _penalties(
    episodes: Sequence[Episode], settings: AdvantageSettings, kl_penalties: KlPenalties
) -> Values:
    invalid = np.array([not turn.valid for turn in turns_of(episodes)], dtype=np.float64)
    return settings.format_penalty * invalid + kl_penalties


def episode_scores(
    episodes: Sequence[Episode], settings: AdvantageSettings, kl_penalties: KlPenalties = 0.0
) -> Values:
    """Returns each episode's return minus its format and KL penalties, [episodes]."""
    episode_index = np.arange(len(episodes)).repeat([len(episode.turns) for episode in episodes])
    penalties = np.bincount(
        episode_index, _penalties(episodes, settings, kl_penalties), len(episodes)
    )
    return np.array([episode.total_reward for episode in episodes], dtype=np.float64) - penalties


def grpo(
    episodes: Sequence[Episode], settings: AdvantageSettings, kl_penalties: KlPenalties = 0.0
) -> Values:
    """Returns GRPO's advantages: the return of each turn's episode, normalised in the group."""
    lengths = [len(episode.turns) for episode in episodes]
    if settings.stats_over == "episode":
        return normalise(episode_scores(episodes, settings, kl_penalties), settings.norm).repeat(
            lengths
        )
    returns = np.array([episode.total_reward for episode in episodes], dtype=np.float64)
    return normalise(
        returns.repeat(lengths) - _penalties(episodes, settings, kl_penalties), settings.norm
    )


def step_returns(
    episodes: Sequence[Episode], settings: AdvantageSettings, kl_penalties: KlPenalties = 0.0
) -> Values:
    """Returns the discounted reward from each turn on, minus that turn's own penalties."""
    returns: list[float] = []
    for episode in reversed(episodes):
        discounted = 0.0
        for turn in reversed(episode.turns):
            discounted = turn.reward + settings.gamma * discounted
            returns.append(discounted)
    return np.array(returns[::-1], dtype=np.float64) - _penalties(episodes, settings, kl_penalties)


def step_groups(episodes: Sequence[Episode], similarity: float | None) -> list[list[int]]:
    """Groups the indices of the turns by the state they acted on, which GiGPO calls an anchor.

    With `similarity`, a turn joins the first group whose state key is at least that similar.
    """
    members: dict[str, list[int]] = {}
    for index, turn in enumerate(turns_of(episodes)):
        key = turn.state_key
        if similarity is not None:
            similar = (
                first
                for first in members
                if SequenceMatcher(None, turn.state_key, first).ratio() >= similarity
            )
            key = next(similar, key)
        members.setdefault(key, []).append(index)
    return list(members.values())


def step_advantages(
    episodes: Sequence[Episode], settings: AdvantageSettings, kl_penalties: KlPenalties = 0.0
) -> Values:
    """Returns each turn's discounted return, normalised among the turns at the same state."""
    return _normalise_by_state(step_returns(episodes, settings, kl_penalties), episodes, settings)


def _normalise_by_state(
    scores: Values, episodes: Sequence[Episode], settings: AdvantageSettings
) -> Values:
    advantages = np.zeros_like(scores)
    for members in step_groups(episodes, settings.similarity):
        advantages[members] = normalise(scores[members], settings.norm)
    return advantages


def gigpo(
    episodes: Sequence[Episode], settings: AdvantageSettings, kl_penalties: KlPenalties = 0.0
) -> Values:
    """Returns GiGPO's advantages: GRPO's, plus `omega` times the step advantages."""
    step_level = step_advantages(episodes, settings, kl_penalties)
    return grpo(episodes, settings, kl_penalties) + settings.omega * step_level


def _has_next(episodes: Sequence[Episode]) -> NDArray[np.bool_]:
    """Returns whether each turn is followed by another of its episode, [turns]."""
    return np.array([left > 0 for each in episodes for left in range(len(each.turns))[::-1]])


def next_state_values(episodes: Sequence[Episode], gamma: float) -> Values:
    """Returns the value of the state that each turn led to, in the graph of the group's states.

    Turns with equal state keys share a node. A node's value is `gamma` times the mean value that
    its turns led to. An episode's last turn leads to 1 if it succeeded, and to 0 otherwise.
    """
    keys = [turn.state_key for turn in turns_of(episodes)]
    nodes = {key: node for node, key in enumerate(dict.fromkeys(keys))}
    sources = np.array([nodes[key] for key in keys], dtype=np.int64)
    has_next = _has_next(episodes)
    outcomes = np.array([float(each.success) for each in episodes for _ in each.turns])
    targets, counts = np.roll(sources, -1), np.bincount(sources)
    values = np.zeros(len(nodes))
    # The graph may have cycles. Values only rise from 0, and every node leads to a last turn.
    while True:
        reached = np.where(has_next, values[targets], outcomes)
        previous, values = values, gamma * np.bincount(sources, reached) / counts
        if (values - previous).max(initial=0) < _EPSILON**2:
            return reached


def graph(
    episodes: Sequence[Episode], settings: AdvantageSettings, kl_penalties: KlPenalties = 0.0
) -> Values:
    """Returns GRPO's advantages, plus `omega` times graph credit in its averaging form.

    That is the logarithm of the next state's value, normalised among the turns at the same state.
    """
    scores = np.log(np.maximum(next_state_values(episodes, settings.gamma), _MIN_VALUE))
    step_level = _normalise_by_state(
        scores - _penalties(episodes, settings, kl_penalties), episodes, settings
    )
    return grpo(episodes, settings, kl_penalties) + settings.omega * step_level


def modulate_by_entropy(
    advantages: Values, entropies: Values, episodes: Sequence[Episode], settings: AdvantageSettings
) -> Values:
    """Applies EMPG to the whole batch, which favours turns of low entropy.

    Args:
        advantages: GRPO's advantages, [turns].
        entropies: Each turn's mean token entropy, [turns]. An untrained turn has NaN, and is left
            out of every mean.
        episodes: The episodes of all groups.
        settings: Gives `k`, `k_next` and `zeta`.
    """
    normalized_entropy = entropies - np.nanmin(entropies)
    normalized_entropy /= np.nanmax(normalized_entropy) + 1e-8
    confidence = np.exp(-settings.k * normalized_entropy)
    has_next = _has_next(episodes)
    next_entropy = np.roll(normalized_entropy, -1)
    future_clarity_bonus = np.where(has_next, np.exp(-settings.k_next * next_entropy), 0.0)
    scaled = confidence / (np.nanmean(confidence) + 1e-8) * advantages
    weighted = scaled + settings.zeta * future_clarity_bonus
    return np.asarray(weighted - np.nanmean(weighted))


ESTIMATORS: dict[str, Callable[[Sequence[Episode], AdvantageSettings, KlPenalties], Values]] = {
    "grpo": grpo,
    "gigpo": gigpo,
    "graph": graph,
    "empg": grpo,  # `batch_advantages` then applies `modulate_by_entropy`.
}


def group_advantages(
    episodes: Sequence[Episode], settings: AdvantageSettings, kl_penalties: KlPenalties = 0.0
) -> Values:
    """Runs the estimator that `settings.name` names, built in or the user's, on one group."""
    if settings.name in ESTIMATORS:
        return ESTIMATORS[settings.name](episodes, settings, kl_penalties)
    with plugins.wrap_errors(f"{settings.name} failed"):
        values = np.array(plugins.load(settings.name)(episodes, settings), dtype=np.float64)
    if values.shape != (len(turns_of(episodes)),) or not np.isfinite(values).all():
        raise SettingsError(f"{settings.name} should give one finite number for each turn.")
    return values


def batch_advantages(
    groups: Sequence[Group], settings: AdvantageSettings, entropies: Values, kl_penalties: Values
) -> Values:
    """Returns the advantage of every turn of every group, [turns].

    Args:
        groups: The batch. Each group is its own baseline.
        settings: Names the estimator.
        entropies: Each turn's mean token entropy, [turns], which only EMPG reads.
        kl_penalties: Each turn's KL penalty, [turns].
    """
    ends = np.cumsum([len(turns_of(group.episodes)) for group in groups])
    parts = zip(groups, np.split(kl_penalties, ends[:-1]), strict=True)
    advantages = np.concatenate(
        [group_advantages(group.episodes, settings, part) for group, part in parts if len(part)]
    )
    if settings.name != "empg":
        return advantages
    return modulate_by_entropy(advantages, entropies, episodes_of(groups), settings)
