"""Confidence intervals. The sample unit is the task, since its episodes are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np

_Z = NormalDist().inv_cdf(0.975)


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float


def success_interval(shares: Sequence[float]) -> Interval:
    """Returns Wilson's 95% interval for the mean of the tasks' success rates.

    It is conservative when a task's rate lies strictly between 0 and 1.
    """
    mean, weight = fmean(shares), _Z**2 / len(shares)
    centre = (mean + weight / 2) / (1 + weight)
    margin = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
    return Interval(
        mean, max(0.0, min(mean, centre - margin)), min(1.0, max(mean, centre + margin))
    )


def paired_interval(
    differences: Sequence[float], error: float = 0.05, is_share: bool = True
) -> Interval:
    """Returns Bonett and Price's interval for the mean of per-task differences.

    It adds one pseudo-win for each side, which keeps its coverage at `1 - error` in small samples.

    Args:
        differences: One model's result minus the other's, for each task.
        error: The chance that the interval misses the true mean.
        is_share: Whether the results lie between 0 and 1. If they do not, a pseudo-win is as large
            as the largest difference, and the interval is widened on the side of the longer tail.
    """
    values, z = np.asarray(differences, dtype=float), NormalDist().inv_cdf(1 - error / 2)
    win = 1.0 if is_share else np.abs(values).max()
    padded, mean = np.append(values, [win, -win]), fmean(differences)
    centre, margin = float(padded.mean()), z * math.sqrt(padded.var() / len(padded))
    if is_share:
        return Interval(mean, max(-1.0, centre - margin), min(1.0, centre + margin))
    # This is the first term of the Cornish-Fisher expansion of a studentised mean's quantile.
    skew = float(np.mean((values - mean) ** 3) / (values.var() or 1.0))
    shift = skew * (2 * z**2 + 1) / (6 * len(values))
    return Interval(mean, centre - margin + min(shift, 0.0), centre + margin + max(shift, 0.0))
