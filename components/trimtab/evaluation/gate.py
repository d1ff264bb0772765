"""The promotion gate, which decides whether a challenger model replaces the champion."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple, Self

from trimtab.evaluation.intervals import paired_interval
from trimtab.evaluation.results import Results
from trimtab.evaluation.settings import PromotionSettings


@dataclass(frozen=True)
class Scorecard:
    """Holds the parts of one model's evaluation that the gate reads."""

    by_task: Mapping[str, float]
    """The success rate on each task."""
    valid_format: float = 1.0
    rewards: Mapping[str, float] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)
    """The type of each task that has one."""

    @classmethod
    def of(cls, results: Results) -> Self:
        summary = results.summary()
        return cls(results.by_task, summary["valid_format"], summary["rewards"], results.types)


class Check(NamedTuple):
    passed: bool
    text: str


@dataclass(frozen=True)
class GateResult:
    """Holds the gate's checks and the numbers behind them. It passes if every check does."""

    checks: list[Check]
    measured: dict[str, float]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def reasons(self) -> list[str]:
        """Returns the texts of the failed checks, or of all checks if none failed."""
        return [check.text for check in self.checks if check.passed == self.passed]


def check_promotion(
    challenger: Scorecard, champion: Scorecard | None, settings: PromotionSettings
) -> GateResult:
    """Checks the challenger's minimum scores, and its paired gain over the champion.

    Args:
        challenger: The new model's results.
        champion: The current model's results on the same tasks, or None if there is none yet.
        settings: The thresholds.
    """
    success = fmean(challenger.by_task.values())
    measured = {"success": success, "valid_format": challenger.valid_format}
    measured["tasks"] = len(challenger.by_task)
    checks = list(_floors(challenger, success, settings))
    if champion is None:
        return GateResult(checks, measured)
    new, old = challenger.by_task, champion.by_task
    # A task on which only one model made the environment fail counts as a loss for that model.
    gains = {task: new.get(task, 0.0) - old.get(task, 0.0) for task in {**new, **old}}
    if (shared := len(new.keys() & old.keys())) < settings.min_tasks:
        few = f"Both finished only {shared} tasks; promotion.min_tasks is {settings.min_tasks}."
        return GateResult([Check(False, few), *checks], measured)
    gain, low, high = paired_interval(list(gains.values()))
    is_significant = low > settings.min_gain
    text = (
        f"On {len(gains)} tasks it gains {_points(gain, low, high)}, which "
        f"{'shows' if is_significant else 'does not show'} a gain of {100 * settings.min_gain:g}."
    )
    measured |= {"champion_success": fmean(old.values()), "gain": gain, "low": low, "high": high}
    return GateResult(
        [Check(is_significant, text), *checks, *_by_type(gains, challenger.types)], measured
    )


def _floors(card: Scorecard, success: float, settings: PromotionSettings) -> Iterator[Check]:
    floors = [
        ("Success", success, settings.min_success, ".1%"),
        ("Valid format", card.valid_format, settings.min_valid_format, ".1%"),
        *(
            (f"The reward '{name}'", card.rewards.get(name, 0.0), floor, ".3g")
            for name, floor in settings.min_rewards.items()
        ),
    ]
    for what, value, floor, spec in floors:
        holds = value >= floor
        side = "meets" if holds else "is below"
        yield Check(holds, f"{what}, at {value:{spec}}, {side} its floor of {floor:{spec}}.")


def _by_type(gains: Mapping[str, float], types: Mapping[str, str]) -> Iterator[Check]:
    grouped = defaultdict[str, list[float]](list)
    for task in gains.keys() & types.keys():
        grouped[types[task]].append(gains[task])
    # This is a Bonferroni correction: among many types, one would often regress by chance.
    intervals = {
        name: paired_interval(values, 0.05 / len(grouped)) for name, values in grouped.items()
    }
    regressed = sorted(name for name, interval in intervals.items() if interval.high < 0)
    for name in regressed:
        yield Check(False, f"Tasks of the type '{name}' regress: {_points(*intervals[name])}.")
    if grouped and not regressed:
        yield Check(True, f"None of {len(grouped)} task types regresses clearly.")


def _points(gain: float, low: float, high: float) -> str:
    return f"{100 * gain:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})"
