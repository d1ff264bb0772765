"""Plans the gate's group-sequential test: when it looks at the results, and how strict it is.

The looks are fixed before anything is played. Each spends a part of the error rate, in proportion
to the episodes that it adds (linear alpha spending). The parts add up to the whole, so by the union
bound the test keeps its error rate however the looks are correlated, and wherever it stops.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

from trimtab.evaluation.intervals import Interval
from trimtab.evaluation.settings import PromotionSettings

ERROR = 0.05
"""The two-sided error rate of all looks together. Half of it is the chance of a false promotion."""

_DEFAULT_BUDGET = 2048
_FIRST_LOOK = 128


@dataclass(frozen=True)
class Look:
    """A point at which the gate may stop, after playing the first `tasks` tasks `repeats` times."""

    tasks: int
    repeats: int = 1
    error: float = ERROR
    """The two-sided error rate of this look's interval."""

    @property
    def plays(self) -> int:
        return self.tasks * self.repeats


def task_budget(settings: PromotionSettings, test_size: int) -> int:
    """Returns the most tasks that the gate plays. `test_size` is the setting `tasks.test`."""
    return settings.max_tasks or settings.tasks or max(_DEFAULT_BUDGET, test_size)


def plan_looks(
    settings: PromotionSettings, test_size: int, supply: int, is_sampled: bool
) -> list[Look]:
    """Returns the looks in order. Each has about twice the episodes of the one before.

    Args:
        settings: The budget.
        test_size: The setting `tasks.test`.
        supply: How many distinct held-out tasks there are.
        is_sampled: Whether replies are sampled, so that playing a task again tells something new.
    """
    budget = task_budget(settings, test_size)
    most = min(budget, supply)
    if (settings.tasks and not settings.max_tasks) or most < settings.min_tasks:
        return [Look(most)]
    # A score has no bounds, and a small sample could miss its rare large losses.
    first = _FIRST_LOOK if settings.metric == "success" else max(_FIRST_LOOK, test_size)
    fewest = max(settings.tasks or first, settings.min_tasks)
    if supply < min(budget, 2 * test_size):  # An early look would save little, and cost power.
        fewest = supply
    repeats = min(settings.max_repeats, budget // most) if is_sampled else 1
    sizes = [(tasks, 1) for tasks in _halvings(most, fewest)]
    sizes += [(most, times) for times in _halvings(repeats, 2) if times > 1]
    plays = [0, *(tasks * times for tasks, times in sizes)]
    return [
        Look(tasks, times, ERROR * (tasks * times - before) / plays[-1])
        for (tasks, times), before in zip(sizes, plays, strict=False)
    ]


def _halvings(most: int, least: int) -> Sequence[int]:
    """Returns `most`, after its half, its quarter and so on, as far as they reach `least`."""
    return [*_halvings(most // 2, least), most] if most // 2 >= least else [most]


def is_futile(gain: Interval, now: Look, last: Look, min_gain: float) -> bool:
    """Says whether the last look would fail even if the episodes still to play went well.

    They are taken to gain the upper end of the present 95% interval. Stopping for futility can
    cost power, but it cannot add a false promotion.

    Args:
        gain: The gain at the look `now`, with its 95% interval.
        now: The present look.
        last: The look that uses up the budget.
        min_gain: The gain that must be shown.
    """
    played, quantile = now.plays / last.plays, NormalDist().inv_cdf
    standard_error = (gain.high - gain.low) / (2 * quantile(1 - ERROR / 2))
    margin = quantile(1 - last.error / 2) * standard_error * math.sqrt(played)
    return played * gain.estimate + (1 - played) * gain.high - margin <= min_gain
