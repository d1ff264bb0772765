"""Whether a challenger has earned the champion's place. Both played the same tasks."""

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
    by_task: Mapping[str, float]
    valid_format: float = 1.0
    rewards: Mapping[str, float] = field(default_factory=dict)
    types: Mapping[str, str] = field(default_factory=dict)
    """Of the tasks that have one."""

    @classmethod
    def of(cls, results: Results) -> Self:
        summary = results.summary()
        return cls(results.by_task, summary["valid_format"], summary["rewards"], results.types)


class Check(NamedTuple):
    passed: bool
    text: str


@dataclass(frozen=True)
class Verdict:
    checks: list[Check]
    measured: dict[str, float]

    @property
    def passed(self) -> bool:
        return all(check.passed for check in self.checks)

    @property
    def reasons(self) -> list[str]:
        """What speaks against it, or if nothing does, what speaks for it."""
        return [check.text for check in self.checks if check.passed == self.passed]


def check_promotion(
    challenger: Scorecard, champion: Scorecard | None, settings: PromotionSettings
) -> Verdict:
    success = fmean(challenger.by_task.values())
    measured = {"success": success, "valid_format": challenger.valid_format}
    measured["tasks"] = len(challenger.by_task)
    checks = list(_floors(challenger, success, settings))
    if champion is None:
        return Verdict(checks, measured)
    mine, theirs = challenger.by_task, champion.by_task
    # To break the environment on a task that the other model finishes is to lose that task.
    gains = {task: mine.get(task, 0.0) - theirs.get(task, 0.0) for task in {**mine, **theirs}}
    if (shared := len(mine.keys() & theirs.keys())) < settings.min_tasks:
        few = f"Both finished only {shared} tasks; promotion.min_tasks is {settings.min_tasks}."
        return Verdict([Check(False, few), *checks], measured)
    gain, low, high = paired_interval(list(gains.values()))
    is_shown = low > settings.min_gain
    text = (
        f"On {len(gains)} tasks it gains {_points(gain, low, high)}, which "
        f"{'shows' if is_shown else 'does not show'} a gain of {100 * settings.min_gain:g}."
    )
    measured |= {"champion_success": fmean(theirs.values()), "gain": gain, "low": low, "high": high}
    return Verdict([Check(is_shown, text), *checks, *_by_type(gains, challenger.types)], measured)


def _floors(card: Scorecard, success: float, settings: PromotionSettings) -> Iterator[Check]:
    floors = [
        ("Success", success, settings.min_success, ".1%"),
        ("Valid format", card.valid_format, settings.min_valid_format, ".1%"),
        *(
            (f"The reward '{name}'", card.rewards.get(name, 0.0), floor, ".3g")
            for name, floor in settings.min_rewards.items()
        ),
    ]
    for what, value, floor, form in floors:
        holds = value >= floor
        side = "meets" if holds else "is below"
        yield Check(holds, f"{what}, at {value:{form}}, {side} its floor of {floor:{form}}.")


def _by_type(gains: Mapping[str, float], types: Mapping[str, str]) -> Iterator[Check]:
    grouped = defaultdict[str, list[float]](list)
    for task in gains.keys() & types.keys():
        grouped[types[task]].append(gains[task])
    # The types share the 5% of error. Otherwise one of many would always seem to fall.
    intervals = {name: paired_interval(own, 0.05 / len(grouped)) for name, own in grouped.items()}
    fallen = sorted(name for name, interval in intervals.items() if interval.high < 0)
    for name in fallen:
        yield Check(False, f"Tasks of the type '{name}' regress: {_points(*intervals[name])}.")
    if grouped and not fallen:
        yield Check(True, f"None of {len(grouped)} task types regresses clearly.")


def _points(gain: float, low: float, high: float) -> str:
    return f"{100 * gain:+.1f} points ({100 * low:+.1f} to {100 * high:+.1f})"
