"""Filters that keep the groups whose returns differ: DAPO's dynamic sampling, and RAGEN's."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from trimtab.algorithms.advantages import Values, episode_scores
from trimtab.algorithms.reward_scales import multiply_rewards, reward_factors, reward_scales
from trimtab.algorithms.settings import FLAT_TOLERANCE, AdvantageSettings, FilterSettings
from trimtab.episodes import Group, Turn


def is_flat(group: Group, tolerance: float = FLAT_TOLERANCE) -> bool:
    """Returns whether all of a group's returns are equal, so that they rank no episode."""
    returns = group.returns
    return not returns or max(returns) - min(returns) <= tolerance


@dataclass(frozen=True)
class RolloutBatch:
    """Holds the groups of one iteration, split by the filter, and the rounds that they took."""

    kept: list[Group]
    dropped: list[Group]
    rounds: int
    expert: list[Group] = field(default_factory=list)
    """The expert's episodes, on the tasks where no sampled episode succeeded."""

    @property
    def sampled(self) -> list[Group]:
        return self.kept + self.dropped


def dynamic_sampling(
    roll_out: Callable[[int], Sequence[Group]],
    size: int,
    max_rounds: int,
    tolerance: float = FLAT_TOLERANCE,
) -> RolloutBatch:
    """Samples rounds until `size` groups are not flat, and pads with the last round's flat ones.

    Args:
        roll_out: Samples `size` new groups, given the number of the round, from 0.
        size: The number of groups to keep.
        max_rounds: The most rounds to sample. With 1, every group is kept.
        tolerance: The largest difference between the returns of a flat group.
    """
    flat = partial(is_flat, tolerance=tolerance)
    kept: list[Group] = []
    dropped: list[Group] = []
    for rounds in range(1, max_rounds + 1):
        groups = sorted(roll_out(rounds - 1), key=flat)
        usable = len(groups) if rounds == max_rounds else sum(not flat(g) for g in groups)
        taken = min(usable, size - len(kept))
        kept += groups[:taken]
        dropped += groups[taken:]
        if len(kept) == size:
            break
    return RolloutBatch(kept, dropped, rounds)


def score_stds(groups: Sequence[Group], settings: AdvantageSettings) -> Values:
    """Returns the sample standard deviation of each group's episode scores, [groups]."""
    scores = (episode_scores(group.episodes, settings) for group in groups)
    return np.array([each.std(ddof=1) if len(each) > 1 else 0.0 for each in scores])


def select_by_variance(stds: Values, settings: FilterSettings) -> list[int]:
    """Returns the sorted indices of the groups to keep, given their `score_stds`."""
    ranking = np.argsort(-stds, kind="stable")
    ranking = ranking[stds[ranking] > 1e-10] if settings.drop_zero else ranking
    ranked, value = stds[ranking], settings.value
    if settings.rule == "top_fraction":
        count = max(1, int(value * len(stds) + 1e-9))
    elif settings.rule == "min_p":
        count = int((ranked >= value * ranked.max(initial=0)).sum())
    elif value >= 1 or not len(ranked):
        count = len(ranked)
    elif settings.rule == "top_p_linear":
        count = int(np.searchsorted(np.cumsum([0, *ranked]), value * ranked.sum() - 0.01))
    else:
        weights = np.exp(ranked - ranked[0])
        count = int(np.searchsorted(weights.cumsum() / weights.sum(), value)) + 1
    return sorted(ranking[:count].tolist())


def variance_filter(
    groups: Sequence[Group], settings: FilterSettings, advantage: AdvantageSettings
) -> RolloutBatch:
    """Keeps the groups whose scores vary most, as StarPO-S does. No group is sampled again."""
    # The parts of a mixture are ranked on the scale of their deviations, also with a critic.
    factors = reward_factors(groups, reward_scales(groups, AdvantageSettings(), {}))
    kept = select_by_variance(score_stds(multiply_rewards(groups, factors), advantage), settings)
    dropped = [group for index, group in enumerate(groups) if index not in kept]
    return RolloutBatch([groups[index] for index in kept], dropped, rounds=1)


def skip_certain_turns(batch: RolloutBatch, max_prob: float) -> tuple[RolloutBatch, int]:
    """Takes the turns whose reply had a probability above `max_prob` out of the loss.

    Their gradient is near zero, yet they cost as much compute as any other turn. They still count
    in their group's advantages. Returns the new batch and the number of tokens that it skips.
    """
    skipped_tokens = 0

    def mark(turn: Turn) -> Turn:
        nonlocal skipped_tokens
        if not (turn.train and turn.tokens and math.exp(sum(turn.tokens.logprobs)) > max_prob):
            return turn
        skipped_tokens += len(turn.tokens.reply)
        return replace(turn, train=False)

    def mark_all(group: Group) -> Group:
        episodes = (replace(each, turns=tuple(map(mark, each.turns))) for each in group.episodes)
        return replace(group, episodes=tuple(episodes))

    return replace(batch, kept=list(map(mark_all, batch.kept))), skipped_tokens
