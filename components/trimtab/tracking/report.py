"""Renders `reports/index.html`, one file that needs no network.

The summary is plain HTML. The episodes are embedded in compressed chunks, which the page's script
unpacks only when one is opened or searched, so that their number does not slow the page down.
"""

import base64
import gzip
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

from trimtab.tracking.charts import Chart, curve, render
from trimtab.tracking.failures import group_failures, most_telling, success_by_task, title_of
from trimtab.tracking.stored_episodes import MODELS, StoredEpisode, by_interest
from trimtab.tracking.thumbnails import Thumbnails
from trimtab.tracking.transcripts import new_messages, text_with_calls
from trimtab.training.reward_hacking import hacking_warnings
from trimtab.training.state import events_of, part_metric

_CHARTS = {
    "validation_success": "Validation success",
    "success": "Training success",
    "reward": "Training reward",
    "valid_format": "Valid replies",
    "reply_tokens": "Tokens in a reply",
    "top_action_share": "Most common action",
    "flat_share": "Flat groups",
    "reward_std": "Reward deviation",
    "entropy": "Token entropy",
    "grad_norm": "Gradient norm",
    "kl_old": "KL to the old policy",
    "kl_reference": "KL to the warm start",
}
_SHARES = ("validation_success", "success", "valid_format", "top_action_share", "flat_share")
_FIRST_SCREEN_GROUPS = 5
_PREVIEW_CHARACTERS = 160
_MAX_SHARED_CHARACTERS = 30
_EPISODES_PER_CHUNK = 100
_MAX_TRANSCRIPT_BYTES = 40 << 20


class CauseRow(NamedTuple):
    """A cause's title, and the number of each model's failed episodes that have it."""

    title: str
    counts: Counter[str | None]


def render_report(
    title: str,
    evaluation: Mapping[str, Any],
    records: Sequence[Mapping[str, Any]],
    episodes: Sequence[StoredEpisode],
) -> str:
    """Renders the page of a finished run.

    Args:
        title: Names the model and the environment.
        evaluation: The contents of `evaluation.json`.
        records: The contents of `rl.jsonl`.
        episodes: The test episodes of the three models, and any training episodes to show.
    """
    episodes = by_interest(episodes)
    by_model = {model: [each for each in episodes if each.model == model] for model in MODELS}
    events, warnings = events_of(records), hacking_warnings(records)
    groups, causes = group_failures(by_model["rl"]), _count_causes(episodes)
    return render(
        "tracking/report.html",
        title=title,
        verdict=verdict(evaluation) + _lost_parts(evaluation),
        evaluation=evaluation,
        tested=len(by_model["rl"]),
        failed=sum(not episode.success for episode in by_model["rl"]),
        main_groups=most_telling(groups, _FIRST_SCREEN_GROUPS),
        groups=groups,
        causes=causes,
        stop_reasons=_count_stop_reasons(episodes),
        events=events,
        warnings=warnings,
        charts=_charts(
            records, [(at, event.kind) for at, event in events], evaluation["rl"].get("by_env", ())
        ),
        data={
            "episodes": list(map(_list_entry, episodes, _previews(episodes))),
            "causes": {key: row.title for key, row in causes.items()},
            **_changed_tasks(by_model["sft"], by_model["rl"]),
            "chunkSize": _EPISODES_PER_CHUNK,
        },
        chunks=_compress(episodes),
        pictures=_pictures(episodes),
    )


def verdict(evaluation: Mapping[str, Any]) -> str:
    """Says in a sentence what RL did to the success on the test tasks."""
    gain, before, after = evaluation["rl_vs_sft"], evaluation["sft"], evaluation["rl"]
    if before["success"] == after["success"]:
        return f"RL made no difference: success stayed at {after['success']:.0%}."
    change = f"from {before['success']:.0%} to {after['success']:.0%}"
    if gain["low"] > 0:
        return f"RL raised success {change}."
    if gain["high"] < 0:
        return f"RL lowered success {change}."
    return f"RL made no clear difference: success went {change}."


def _lost_parts(evaluation: Mapping[str, Any]) -> str:
    gains = evaluation["rl_vs_sft"].get("by_env", {})
    lost = [name for name, gain in gains.items() if gain["high"] < 0]
    return f" Success fell on {', '.join(lost)}." if lost else ""


def _charts(
    records: Sequence[Mapping[str, Any]], marks: list[tuple[float, str]], parts: Iterable[str]
) -> list[Chart]:
    shown = [(label, name, name in _SHARES) for name, label in _CHARTS.items()]
    shown += [
        (f"{_CHARTS[name]}: {part}", part_metric(part, name), True)
        for part in parts
        for name in ("validation_success", "success")
    ]
    charts = (
        Chart(label, curve(records, name), is_share=is_share, marks=marks)
        for label, name, is_share in shown
    )
    return [chart for chart in charts if chart.line]


def _count_causes(episodes: Sequence[StoredEpisode]) -> dict[str, CauseRow]:
    rows: dict[str, CauseRow] = {}
    for episode in episodes:
        for cause in episode.causes:
            row = rows.setdefault(str(cause), CauseRow(title_of(cause), Counter()))
            row.counts[episode.model] += not episode.success
    return dict(sorted(rows.items(), key=lambda pair: -pair[1].counts["rl"]))


def _count_stop_reasons(episodes: Sequence[StoredEpisode]) -> dict[str, Counter[str]]:
    counts: dict[str, Counter[str]] = {}
    for episode in episodes:
        if episode.model and not episode.success:
            counts.setdefault(episode.stop_reason, Counter())[episode.model] += 1
    return counts


def _changed_tasks(
    before: Sequence[StoredEpisode], after: Sequence[StoredEpisode]
) -> dict[str, list[tuple[str, float, float]]]:
    """Lists the tasks that RL fixed and broke, with their two success rates."""
    old, new = success_by_task(before), success_by_task(after)
    pairs = [(task, old[task], new[task]) for task in new if task in old]
    pairs.sort(key=lambda pair: -abs(pair[2] - pair[1]))
    return {
        "fixed": [pair for pair in pairs if pair[2] > pair[1]],
        "broke": [pair for pair in pairs if pair[2] < pair[1]],
    }


def _previews(episodes: Sequence[StoredEpisode]) -> list[str]:
    """Returns the start of each episode's opening, without a long start that they all share."""
    openings = [episode.opening for episode in episodes]
    shared = commonprefix(list(filter(None, openings)))  # noqa: RUF071
    shared = shared.partition("[picture ")[0]  # A label that is cut shows no picture.
    start = max(shared.rfind(" "), shared.rfind("\n")) + 1
    if start <= _MAX_SHARED_CHARACTERS or len(set(openings) - {""}) == 1:
        return [opening[:_PREVIEW_CHARACTERS] for opening in openings]
    return [opening and f"…{opening[start : start + _PREVIEW_CHARACTERS]}" for opening in openings]


def _list_entry(episode: StoredEpisode, preview: str) -> dict[str, Any]:
    return {
        "task": episode.task_id,
        "type": episode.task_type,
        "model": episode.model or "training",
        "iteration": episode.iteration,
        "result": episode.result,
        "stop": episode.stop_reason,
        "reward": episode.reward,
        "advantage": episode.advantage,
        "turns": len(episode.turns),
        "causes": list(map(str, episode.causes)),
        "preview": preview,
    }


def _transcript(episode: StoredEpisode) -> dict[str, Any]:
    turns = [
        turn.model_dump(mode="json", exclude={"messages", "observation", "actions"})
        | {"messages": [(each["role"], text_with_calls(each)) for each in messages]}
        for turn, messages in zip(episode.turns, new_messages(episode), strict=True)
    ]
    return {"turns": turns, "ending": episode.ending, "error": episode.error}


def _pictures(episodes: Sequence[StoredEpisode]) -> dict[str, str]:
    """Returns the URLs of the pictures that fit, by the labels that stand for them in the text."""
    thumbnails = Thumbnails()
    images = (image for episode in episodes for image in episode.images)
    return {str(image): url for image in images if (url := thumbnails.get(image))}


def _compress(episodes: Sequence[StoredEpisode]) -> list[str]:
    chunks: list[str] = []
    for start in range(0, len(episodes), _EPISODES_PER_CHUNK):
        transcripts = list(map(_transcript, episodes[start : start + _EPISODES_PER_CHUNK]))
        text = json.dumps(transcripts, ensure_ascii=False)
        packed = gzip.compress(text.encode(), compresslevel=6, mtime=0)
        chunks.append(base64.b64encode(packed).decode())
        if sum(map(len, chunks)) > _MAX_TRANSCRIPT_BYTES:
            return chunks[:-1]
    return chunks
