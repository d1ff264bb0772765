"""Filters spend the update on groups whose episodes differ: DAPO's dynamic one, and RAGEN's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from trimtab.algorithms.advantages import Values, episode_scores
from trimtab.algorithms.settings import FLAT_TOLERANCE, AdvantageSettings, FilterSettings
from trimtab.episodes import Group


def is_flat(group: Group, tolerance: float = FLAT_TOLERANCE) -> bool:
    """Whether all returns are equal, so that no episode is better than another."""
    returns = group.returns
    return not returns or max(returns) - min(returns) <= tolerance


@dataclass(frozen=True)
class RolloutBatch:
    kept: list[Group]
    dropped: list[Group]
    rounds: int

    @property
    def sampled(self) -> list[Group]:
        return self.kept + self.dropped


def dynamic_sampling(
    roll_out: Callable[[int], Sequence[Group]],
    size: int,
    max_rounds: int,
    tolerance: float = FLAT_TOLERANCE,
) -> RolloutBatch:
    """Rolls out rounds until `size` groups have contrast, and pads with the last round's flat ones.

    With one round, every group is kept: that is no filter at all.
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
    scores = (episode_scores(group.episodes, settings) for group in groups)
    return np.array([own.std(ddof=1) if len(own) > 1 else 0.0 for own in scores])


def select_by_variance(deviations: Values, settings: FilterSettings) -> list[int]:
    """The indices of the groups that the variance filter keeps, in their own order."""
    ranking = np.argsort(-deviations, kind="stable")
    ranking = ranking[deviations[ranking] > 1e-10] if settings.drop_zero else ranking
    ranked, value = deviations[ranking], settings.value
    if settings.rule == "top_fraction":
        count = max(1, int(value * len(deviations) + 1e-9))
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
    groups: Sequence[Group], settings: FilterSettings, scoring: AdvantageSettings
) -> RolloutBatch:
    kept = select_by_variance(score_stds(groups, scoring), settings)
    dropped = [group for index, group in enumerate(groups) if index not in kept]
    return RolloutBatch([groups[index] for index in kept], dropped, rounds=1)
