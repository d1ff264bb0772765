"""One self-contained HTML page about a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from jinja2 import Environment, StrictUndefined

from trimtab.episodes import Episode
from trimtab.tracking.curves import curve
from trimtab.transcripts import outcome, transcript

_CHARTS = {
    "validation_success": "Validation success",
    "success": "Training success, before filtering",
    "reward_std": "Reward deviation within groups",
    "entropy": "Token entropy",
    "grad_norm": "Gradient norm",
    "kl_reference": "KL to the warm start",
}
_EPISODES = 6


@dataclass(frozen=True)
class Chart:
    title: str
    values: list[tuple[int, float]]

    @property
    def last_step(self) -> int:
        return max(self.values[-1][0], 1)

    @property
    def top(self) -> float:
        return 1.0 if "success" in self.title else max(value for _, value in self.values) or 1.0

    @property
    def dots(self) -> list[tuple[float, float]]:
        """In percent of the plotting area, from its top left."""
        return [
            (round(100 * step / self.last_step, 2), round(100 - 100 * value / self.top, 2))
            for step, value in self.values
        ]


def render_report(
    title: str,
    evaluation: Mapping[str, Any],
    records: Sequence[Mapping[str, Any]],
    before: Sequence[Episode],
    after: Sequence[Episode],
) -> str:
    """`before` and `after` are the warm start's and the RL model's episodes on the test tasks."""
    source = files("trimtab.tracking").joinpath("report.html").read_text(encoding="utf-8")
    template = Environment(autoescape=True, undefined=StrictUndefined).from_string(source)
    earlier = {episode.task_id: episode for episode in before}
    pairs = [(earlier[each.task_id], each) for each in after if each.task_id in earlier]
    charts = (Chart(label, curve(records, name)) for name, label in _CHARTS.items())
    return template.render(
        title=title,
        evaluation=evaluation,
        charts=[chart for chart in charts if chart.values],
        pairs=pairs[:_EPISODES],
        outcome=outcome,
        transcript=transcript,
    )
