"""The promotion gate, which decides whether a challenger model replaces the champion."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from trimtab.evaluation.comparison import Comparison, Scorecard
from trimtab.evaluation.sequential import ERROR, Look, is_futile
from trimtab.evaluation.settings import PromotionSettings

_MAX_NAMED_TASKS = 10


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


def check_sequentially(
    play: Callable[[Look], Comparison],
    looks: Sequence[Look],
    settings: PromotionSettings,
    test_size: int,
) -> GateResult:
    """Plays look after look until the answer is clear, and returns that look's verdict.

    Args:
        play: Plays what a look adds, and compares the challenger with the champion on all so far.
        looks: The result of `plan_looks`.
        settings: The thresholds.
        test_size: The setting `tasks.test`. If the gain is shown but another check is in doubt,
            the gate plays this many tasks before it decides.
    """
    for number, look in enumerate(looks, 1):
        comparison = play(look)
        verdict = _compare(comparison, settings, look.error)
        (gain, *others), ending = verdict.checks, None
        if number == len(looks):
            ending = "That is all that the budget and the held-out tasks allow."
        elif gain.passed:
            subsets = comparison.by_type, comparison.by_env, comparison.in_success.by_env
            is_behind = any(each.estimate < 0 for gains in subsets for each in gains.values())
            if look.tasks >= test_size or (verdict.passed and not is_behind):
                ending = "That was clear enough to stop early."
        elif is_futile(comparison.gain(), look, looks[-1], settings.min_gain):
            ending = "The rest of the budget would hardly change that."
        if ending:
            break
    if len(looks) > 1:
        repeats = f" Each task was played {look.repeats} times." if look.repeats > 1 else ""
        gain = gain._replace(text=f"{gain.text}{repeats} {ending}")
    return GateResult([gain, *others], verdict.measured | {"look": number, "repeats": look.repeats})


def check_promotion(
    challenger: Scorecard, champion: Scorecard | None, settings: PromotionSettings
) -> GateResult:
    """Checks the challenger's limits, and its paired gain over the champion, in a single look.

    Args:
        challenger: The new model's results.
        champion: The current model's results on the same tasks, or None if there is none yet.
        settings: The thresholds.
    """
    if champion is None:
        return _check_limits(challenger, settings)
    return _compare(Comparison(challenger, champion), settings, ERROR)


def check_regression_tasks(card: Scorecard, ids: Sequence[str]) -> Check:
    """Checks that the model won most of its episodes on each task of `ids`."""
    rates = card.counting_errors_as(0.0)
    if not (lost := [task for task in ids if rates.get(task, 0.0) <= 0.5]):
        return Check(True, f"It wins every regression task, of {len(ids)}.")
    named = ", ".join(lost[:_MAX_NAMED_TASKS]) + (", ..." if len(lost) > _MAX_NAMED_TASKS else "")
    return Check(False, f"It fails {len(lost)} of {len(ids)} regression tasks: {named}.")


def _compare(comparison: Comparison, settings: PromotionSettings, error: float) -> GateResult:
    """Returns every check of one look, with that of the gain first."""
    new, old = comparison.new.by_task, comparison.old.by_task
    limits = _check_limits(comparison.new, settings)
    if (shared := len(new) + len(old) - len(comparison.gains)) < settings.min_tasks:
        few = f"Both finished only {shared} tasks; promotion.min_tasks is {settings.min_tasks}."
        return GateResult([Check(False, few), *limits.checks], limits.measured)
    gain = comparison.gain(error)
    is_shown = gain.low > settings.min_gain
    unit, metric = (100, "") if comparison.is_success else (1, f" in '{settings.metric}'")
    text = (
        f"On {len(comparison.gains)} tasks it gains {comparison.describe(gain)}{metric}, which "
        f"{'shows' if is_shown else 'does not show'} a gain of {unit * settings.min_gain:g}."
    )
    if missing := comparison.missing_reward(settings.metric):
        text = f"{missing} {text}"
    measured = {"gain": gain.estimate, "low": gain.low, "high": gain.high}
    return GateResult(
        [
            Check(is_shown, text),
            *limits.checks,
            *_check_types(comparison),
            *_check_parts(comparison),
        ],
        limits.measured | measured | {"champion_success": fmean(old.values())},
    )


def _check_limits(card: Scorecard, settings: PromotionSettings) -> GateResult:
    success, checks = fmean(card.by_task.values()), []
    floors = [
        ("Success", success, settings.min_success, ".1%"),
        ("Valid format", card.valid_format, settings.min_valid_format, ".1%"),
        *(
            (f"The reward '{name}'", card.rewards.get(name, 0.0), floor, ".3g")
            for name, floor in settings.min_rewards.items()
        ),
    ]
    for what, value, floor, spec in floors:
        side = "meets" if value >= floor else "is below"
        text = f"{what}, at {value:{spec}}, {side} its floor of {floor:{spec}}."
        checks.append(Check(value >= floor, text))
    for what, value, limit in (
        ("turns", card.turns, settings.max_mean_turns),
        ("tokens", card.tokens, settings.max_mean_tokens),
    ):
        if limit is not None:
            side = "within" if value <= limit else "above"
            text = f"An episode takes {value:.2f} {what} on average, {side} the limit of {limit:g}."
            checks.append(Check(value <= limit, text))
    measured = {"success": success, "valid_format": card.valid_format, "tasks": len(card.by_task)}
    return GateResult(checks, measured | {"turns": card.turns, "tokens": card.tokens})


def _check_types(comparison: Comparison) -> Iterator[Check]:
    regressed = {name: gain for name, gain in comparison.by_type.items() if gain.high < 0}
    for name, gain in regressed.items():
        yield Check(False, f"Tasks of the type '{name}' regress: {comparison.describe(gain)}.")
    if comparison.by_type and not regressed:
        yield Check(True, f"None of {len(comparison.by_type)} task types regresses clearly.")


def _check_parts(comparison: Comparison) -> list[Check]:
    """Refuses a clear loss on any part of a mixture, in the gate's metric or in success."""
    compared = {"": comparison.in_success}
    if not comparison.is_success:
        compared[" in promotion.metric"] = comparison
    losses = [
        Check(False, f"The part '{name}' regresses{metric}: {each.describe(gain)}.")
        for metric, each in compared.items()
        for name, gain in each.by_env.items()
        if gain.high < 0
    ]
    if losses or not comparison.by_env:
        return losses
    return [Check(True, f"None of {len(comparison.by_env)} parts regresses clearly.")]
