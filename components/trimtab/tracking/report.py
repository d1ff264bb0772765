"""Renders the page of a finished run."""

from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.episodes import Episode
from trimtab.tracking.charts import Chart, curve, render
from trimtab.training.state import events_of
from trimtab.transcripts import outcome, transcript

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
