"""RL records as curves over the number of finished iterations."""

import csv
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trimtab.files import atomically

_VALIDATION = "validation_success"
_PLOTTED = ("success", "valid_format", "reward_std", "entropy", "grad_norm", "kl_reference")

Point = tuple[int, dict[str, float]]


def points(record: Mapping[str, Any]) -> list[Point]:
    """A record's values by step. The first record's validation is the warm start's: step 0."""
    values = dict(record)
    step = values.pop("iteration")
    if step > 1:
        return [(step, values)]
    warm_start = {_VALIDATION: values.pop(_VALIDATION)}
    return [(0, warm_start), (step, {name.removeprefix("last_"): v for name, v in values.items()})]


def curve(records: Sequence[Mapping[str, Any]], name: str) -> list[tuple[int, float]]:
    steps = (point for record in records for point in points(record))
    return [(step, values[name]) for step, values in steps if name in values]


def write_plots(folder: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """One CSV file a curve, for `dvc plots`."""
    with atomically(folder) as draft:
        draft.mkdir()
        for name in (_VALIDATION, *_PLOTTED):
            with (draft / f"{name}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([("iteration", name), *curve(records, name)])
