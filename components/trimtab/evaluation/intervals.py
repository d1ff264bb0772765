"""Confidence intervals. The sample unit is the task, since its episodes are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance
from typing import NamedTuple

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


def paired_interval(differences: Sequence[float], error: float = 0.05) -> Interval:
    """Returns Bonett and Price's interval for the mean of per-task differences in success.

    It adds one pseudo-win for each side, which keeps its coverage at `1 - error` in small samples.
    """
    padded, z = [*differences, 1.0, -1.0], NormalDist().inv_cdf(1 - error / 2)
    centre, margin = fmean(padded), z * math.sqrt(pvariance(padded) / len(padded))
    return Interval(fmean(differences), max(-1.0, centre - margin), min(1.0, centre + margin))
