"""Turns a run's metrics into curves, for CSV files and for the charts of HTML pages."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from trimtab.training.state import EVENTS
from trimtab.utils.files import atomic_write

_PLOTTED = (
    "validation_success",
    "success",
    "valid_format",
    "reward_std",
    "entropy",
    "grad_norm",
    "kl_reference",
)

_WARM_START = re.compile("(env/[^/]+/)?validation_")
_AFTER_FIRST = re.compile("^(env/[^/]+/)?last_")

Point = tuple[int, dict[str, float]]


def points(record: Mapping[str, Any]) -> list[Point]:
    """Splits an iteration's record into steps. The warm start's validation becomes step 0."""
    values = dict(record)
    step = values.pop("iteration")
    values |= {f"guard/{event['kind']}": 1 for event in values.pop(EVENTS, ())}
    if step > 1:
        return [(step, values)]
    warm_start = {name: values.pop(name) for name in record if _WARM_START.match(name)}
    return [
        (0, warm_start | {"env_steps": 0}),
        (step, {_AFTER_FIRST.sub(r"\1", name): v for name, v in values.items()}),
    ]


def curve(
    records: Sequence[Mapping[str, Any]], name: str, over: str = "iteration"
) -> list[tuple[float, float]]:
    """Returns the values of the metric `name`, each paired with that of the metric `over`."""
    steps = (point for record in records for point in points(record))
    return [(values.get(over, step), values[name]) for step, values in steps if name in values]


def write_plots(folder: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """Writes one CSV file for each curve, for `dvc plots`."""
    with atomic_write(folder) as draft:
        draft.mkdir()
        for name in _PLOTTED:
            with (draft / f"{name}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([("iteration", name), *curve(records, name)])


Line = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    """A line chart that the templates draw as SVG."""

    title: str
    line: Line
    is_share: bool = False
    band: Line = ()
    """The outline of an area behind the line."""
    others: Sequence[Line] = ()
    """Faint lines to compare with."""
    marks: Sequence[tuple[float, str]] = ()

    @cached_property
    def bounds(self) -> tuple[float, float, float]:
        """Returns the largest x, the smallest y and the largest y."""
        all_points = [point for line in (self.line, self.band, *self.others) for point in line]
        right, heights = max(x for x, _ in all_points) or 1, [0, *(y for _, y in all_points)]
        return right, min(heights), 1.0 if self.is_share else max(heights) or 1.0

    def label(self, y: float) -> str:
        """Formats a value in few characters."""
        if self.is_share:
            return f"{y:.0%}"
        return f"{y:.0f}" if abs(y) >= 10 else f"{y:.2g}" if abs(y) >= 0.01 or not y else f"{y:.0e}"

    def x(self, value: float) -> float:
        return round(40 + 250 * value / self.bounds[0], 1)

    def points(self, line: Line) -> str:
        _, bottom, top = self.bounds
        return " ".join(f"{self.x(x)},{10 + 120 * (top - y) / (top - bottom):.1f}" for x, y in line)


def render(template: str, **values: Any) -> str:
    """Renders a Jinja template, given by its path in the package."""
    loader = PackageLoader("trimtab", "")
    pages = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    return pages.get_template(template).render(values)
