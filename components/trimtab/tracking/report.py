"""Renders a run's curves as CSV files and as one self-contained HTML page."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from trimtab.episodes import Episode
from trimtab.training.state import EVENTS, events_of
from trimtab.transcripts import outcome, transcript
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

Point = tuple[int, dict[str, float]]


def points(record: Mapping[str, Any]) -> list[Point]:
    """Splits an iteration's record into steps. The warm start's validation becomes step 0."""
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


_CHARTS = {
    "validation_success": "Validation success",
    "success": "Training success, before filtering",
    "valid_format": "Valid replies",
    "flat_share": "Flat groups",
    "reward_std": "Reward deviation within groups",
    "entropy": "Token entropy",
    "grad_norm": "Gradient norm",
    "kl_old": "KL to the collecting policy",
    "kl_reference": "KL to the warm start",
}
_SHARES = ("validation_success", "success", "valid_format", "flat_share")
_EPISODES = 6


def render_report(
    title: str,
    evaluation: Mapping[str, Any],
    records: Sequence[Mapping[str, Any]],
    before: Sequence[Episode],
    after: Sequence[Episode],
) -> str:
    """Renders the page of a finished run.

    Args:
        title: The page's heading.
        evaluation: The contents of `evaluation.json`.
        records: The contents of `rl.jsonl`.
        before: The warm start's episodes on the test tasks.
        after: The RL model's episodes on the same tasks.
    """
    earlier = {episode.task_id: episode for episode in before}
    pairs = [(earlier[each.task_id], each) for each in after if each.task_id in earlier]
    events = events_of(records)
    marks = [(iteration, event.kind) for iteration, event in events]
    charts = (
        Chart(label, curve(records, name), is_share=name in _SHARES, marks=marks)
        for name, label in _CHARTS.items()
    )
    return render(
        "tracking/report.html",
        events=events,
        title=title,
        evaluation=evaluation,
        charts=[chart for chart in charts if chart.line],
        pairs=pairs[:_EPISODES],
        outcome=outcome,
        transcript=transcript,
    )
