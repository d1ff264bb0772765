"""`trimtab compare`."""

import json
from pathlib import Path
from typing import Any

from trimtab.errors import DataError, SettingsError
from trimtab.evaluation.comparison import Comparison, Scorecard
from trimtab.evaluation.intervals import Interval
from trimtab.registry.sources import locate_model
from trimtab.settings import Settings
from trimtab.stages.context import Context
from trimtab_flows.cli.evaluate import evaluation_context
from trimtab_flows.cli.output import show_results

_MAX_LISTED_TASKS = 10


def main(a: str, b: str, metric: str | None, as_json: bool) -> None:
    with evaluation_context() as context:
        metric = _choose_metric(context.settings, metric)
        # Both are found first, so that a mistyped B costs no evaluation.
        models = {"A": _locate(context, a), "B": _locate(context, b)}
        build, tasks = context.build, context.tasks("test")
        summaries, cards = {}, {}
        for side, model in models.items():
            results = build.evaluate(build.policy(model), tasks, side)
            summaries[side], cards[side] = results.summary(), Scorecard.of(results, metric)
    comparison = Comparison(cards["B"], cards["A"])
    if missing := comparison.missing_reward(metric):
        raise DataError(missing)
    if as_json:
        sides = {"a": {"model": a} | summaries["A"], "b": {"model": b} | summaries["B"]}
        print(json.dumps({"metric": metric} | _as_record(comparison) | sides, indent=2))
    else:
        show_results({f"A: {a}": summaries["A"], f"B: {b}": summaries["B"]})
        _show_comparison(comparison, metric)


def _choose_metric(settings: Settings, given: str | None) -> str:
    try:
        settings.check_metric(metric := given or settings.promotion.metric, "--metric")
    except ValueError as error:
        raise SettingsError(str(error)) from error
    return metric


def _locate(context: Context, name: str) -> Path | str:
    """Finds a model as `trimtab evaluate` does, or a version by its bare number or alias."""
    if name == context.settings.model.name:
        return name
    is_version = name.isdecimal() or name.startswith("@") or name in ("champion", "challenger")
    if is_version:
        from trimtab.registry.versions import uri_of  # MLflow takes seconds to import.

        uri = uri_of(context.settings.registry.name, name)
        if Path(name).is_dir():
            raise SettingsError(f"'{name}' is a folder, or a version. Write ./{name} or {uri}.")
        name = uri
    return locate_model(name, context.workspace.state)


def _show_comparison(comparison: Comparison, metric: str) -> None:
    gain, gains = comparison.gain(), comparison.gains
    print(f"B minus A in {metric}, with the paired 95% interval: {comparison.describe(gain)}.")
    if gain.low > 0 or gain.high < 0:
        print(f"{'B' if gain.low > 0 else 'A'} is better.")
    else:
        print(f"These {len(gains)} tasks do not show which is better.")
    for name, each in comparison.by_env.items():
        print(f"  part {name}: {comparison.describe(each)}")
    for name, each in comparison.by_type.items():
        print(f"  type {name}: {comparison.describe(each)}")
    print(f"\nThey are level on {sum(each == 0 for each in gains.values())} tasks.")
    for side, sign in (("B", 1), ("A", -1)):
        leads = {task: sign * each for task, each in gains.items() if sign * each > 0}
        print(f"{side} does better on {len(leads)}{':' if leads else '.'}")
        for task in sorted(leads, key=lambda task: -leads[task])[:_MAX_LISTED_TASKS]:
            a, b = comparison.pairs[task]
            print(f"  {task}  A {a:.3g}, B {b:.3g}")
        if len(leads) > _MAX_LISTED_TASKS:
            print(f"  and {len(leads) - _MAX_LISTED_TASKS} more, which --json lists")


def _as_record(comparison: Comparison) -> dict[str, Any]:
    def named(gain: Interval) -> dict[str, float]:
        return {"difference": gain.estimate, "low": gain.low, "high": gain.high}

    by_env = {name: named(gain) for name, gain in comparison.by_env.items()}
    return named(comparison.gain()) | {
        **({"by_env": by_env} if by_env else {}),
        "by_type": {name: named(gain) for name, gain in comparison.by_type.items()},
        "by_task": [{"task_id": task, "a": a, "b": b} for task, (a, b) in comparison.pairs.items()],
    }
