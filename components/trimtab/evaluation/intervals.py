"""Confidence intervals. The sample unit is the task, since its episodes are not independent."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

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


def seed_and_task_interval(differences: ArrayLike) -> Interval:
    """Returns a 95% interval for a difference in success, over new seeds and new tasks.

    The seeds' means vary with the seed and with each episode's luck, which Student's interval
    covers. All seeds share their tasks, so that interval misses how the tasks themselves favour one
    side. A two-way analysis of variance estimates that part, and the two margins are added in
    squares. The result is never narrower than `paired_interval` over the tasks, which is all that
    one seed gives.

    Args:
        differences: One configuration's success rate minus the other's, [seeds, tasks].
    """
    from scipy.stats import t as student  # It takes half a second to import.

    values = np.asarray(differences, dtype=float)
    seeds, tasks = values.shape
    over_tasks = paired_interval(values.mean(0).tolist())
    if seeds == 1:
        return over_tasks
    by_seed, task_variance = values.mean(1), 0.0
    if tasks > 1:
        residuals = values - values.mean(0) - by_seed[:, None] + values.mean()
        noise = np.square(residuals).sum() / ((seeds - 1) * (tasks - 1))
        task_variance = max(0.0, values.mean(0).var(ddof=1) - noise / seeds)
    margin = math.hypot(
        student.ppf(0.975, seeds - 1) * by_seed.std(ddof=1) / math.sqrt(seeds),
        _Z * math.sqrt(task_variance / tasks),
    )
    mean, low, high = over_tasks
    return Interval(mean, max(-1.0, min(low, mean - margin)), min(1.0, max(high, mean + margin)))
