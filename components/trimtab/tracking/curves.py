"""RL records as curves over the number of finished iterations."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trimtab.files import atomically
from trimtab.stability.events import EVENTS, events_of
from trimtab.tracking.runs import Run

_PLOTTED = (
    "validation_success",
    "success",
    "valid_format",
    "reward_std",
    "entropy",
    "grad_norm",
    "kl_reference",
)

Point = tuple[int, dict[str, float]]


def points(record: Mapping[str, Any]) -> list[Point]:
    """A record's values by step. The first record's validation is the warm start's: step 0."""
    values = dict(record)
    step = values.pop("iteration")
    values |= {f"guard/{event['kind']}": 1 for event in values.pop(EVENTS, ())}
    if step > 1:
        return [(step, values)]
    warm_start = {name: values.pop(name) for name in record if name.startswith("validation_")}
    return [
        (0, warm_start | {"env_steps": 0}),
        (step, {name.removeprefix("last_"): v for name, v in values.items()}),
    ]


def log_record(run: Run, record: Mapping[str, Any]) -> None:
    for point in points(record):
        run.log_step(*point)
    for iteration, event in events_of([record]):
        run.tag(f"guard.{iteration:04d}.{event.kind}", event.text)


def curve(
    records: Sequence[Mapping[str, Any]], name: str, over: str = "iteration"
) -> list[tuple[float, float]]:
    steps = (point for record in records for point in points(record))
    return [(values.get(over, step), values[name]) for step, values in steps if name in values]


def write_plots(folder: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """One CSV file a curve, for `dvc plots`."""
    with atomically(folder) as draft:
        draft.mkdir()
        for name in _PLOTTED:
            with (draft / f"{name}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([("iteration", name), *curve(records, name)])
