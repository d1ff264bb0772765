"""95% intervals over tasks. Episodes of one task are not independent, so tasks are what counts."""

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
    """Wilson's interval. It is conservative where a task's share lies between 0 and 1."""
    mean, weight = fmean(shares), _Z**2 / len(shares)
    centre = (mean + weight / 2) / (1 + weight)
    reach = math.sqrt(weight * mean * (1 - mean) + weight**2 / 4) / (1 + weight)
    return Interval(mean, max(0.0, min(mean, centre - reach)), min(1.0, max(mean, centre + reach)))


def paired_interval(differences: Sequence[float], error: float = 0.05) -> Interval:
    """Bonett and Price's interval: an imagined win for each side keeps small samples honest."""
    padded, z = [*differences, 1.0, -1.0], NormalDist().inv_cdf(1 - error / 2)
    centre, reach = fmean(padded), z * math.sqrt(pvariance(padded) / len(padded))
    return Interval(fmean(differences), max(-1.0, centre - reach), min(1.0, centre + reach))
