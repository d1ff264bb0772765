"""`trimtab episodes`."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import get_args

from trimtab.errors import DataError, SettingsError
from trimtab.tracking.causes import CUT_REPLIES, CauseKind
from trimtab.tracking.group_samples import read_sample
from trimtab.tracking.stored_episodes import MODELS, StoredEpisode, StoredTurn, read_stored
from trimtab.tracking.transcripts import new_messages, text_with_calls
from trimtab.utils.files import read_jsonl
from trimtab.utils.settings import suggest
from trimtab.workspace import Workspace

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def main(
    model: str | None,
    iteration: int | None,
    failed: bool,
    task: str | None,
    task_type: str | None,
    cause: str | None,
    search: str | None,
    show: bool,
    as_json: bool,
    images: Path | None = None,
    part: str | None = None,
) -> None:
    workspace = Workspace(Path.cwd())  # The folder of `trimtab.train` has no params.yaml.
    if iteration is None:
        stored = _test_episodes(workspace, model or "rl")
    else:
        stored = _training_episodes(workspace, iteration)
    if task is not None and all(each.task_id != task for each in stored):
        hint = " For a training task, add --iteration." if iteration is None else ""
        raise SettingsError(f"The stored episodes have no task '{task}'.{hint}")
    _require_known("task type", task_type, [each.task_type for each in stored if each.task_type])
    _require_known("part", part, [each.part for each in stored if each.part])
    found = [str(each) for episode in stored for each in episode.causes]
    _require_known("cause", cause, [*get_args(CauseKind), *found])
    chosen = [
        episode
        for episode in stored
        if not (failed and episode.success)
        and task in (None, episode.task_id)
        and part in (None, episode.part)
        and task_type in (None, episode.task_type)
        and (not cause or any(cause in (each.kind, str(each)) for each in episode.causes))
        and (not search or search.casefold() in "\n".join(_in_full(episode)).casefold())
    ]
    if images:
        _save_images(chosen, images)
    if as_json:
        _print(episode.to_json() for episode in chosen)
        return
    lines = (line for each in chosen for line in _in_full(each)) if show or task else _table(chosen)
    # What a model or a tool said must not control the terminal.
    _print(_CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], line) for line in lines)
    print(_summary(chosen, len(stored)), file=sys.stderr)


def _save_images(episodes: Sequence[StoredEpisode], folder: Path) -> None:
    images = {image for episode in episodes for image in episode.images}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for image in images:
            (folder / f"{image.hash}.png").write_bytes(image.png)
    except OSError as error:
        raise DataError(f"Cannot write to {folder}: {error.strerror}.") from error
    print(f"Saved {len(images)} pictures in {folder}, each under its hash.", file=sys.stderr)


def _test_episodes(workspace: Workspace, listed: str) -> list[StoredEpisode]:
    models = [name.strip().lower() for name in listed.split(",")]
    for name in models:
        _require_known("model", name, MODELS)
    if workspace.test_episodes.exists():
        return [each for each in read_stored(workspace.test_episodes) if each.model in models]
    if (workspace.reports / "evaluation.json").exists():
        raise DataError(
            "This evaluation has no stored episodes. To evaluate again without training, run "
            "`dvc repro --force --single-item evaluate`."
        )
    raise DataError(f"{workspace.root} has no evaluation. Go to a workspace, and `trimtab run`.")


def _training_episodes(workspace: Workspace, iteration: int) -> list[StoredEpisode]:
    history = workspace.reports / "rl.jsonl"
    records = read_jsonl(history) if history.exists() else []
    record = next((each for each in records if each["iteration"] == iteration), None)
    if record is None:
        raise DataError(f"There is no iteration {iteration}. RL has finished {len(records)} here.")
    if not (episodes := read_sample(workspace.group_samples, record)):
        raise DataError(
            f"No group of iteration {iteration} is stored. It ran in another folder, under an "
            "earlier Trimtab, or with tracking.groups_per_iteration: 0."
        )
    return episodes


def _require_known(what: str, name: str | None, known: Sequence[str]) -> None:
    if name is not None and name not in known:
        choices = list(dict.fromkeys(known))
        hint = f" {suggest(name, choices[:1000])}" if choices else ""
        raise SettingsError(f"The stored episodes have no {what} '{name}'.{hint}")


def _print(lines: Iterator[str]) -> None:
    try:
        sys.stdout.writelines(f"{line}\n" for line in lines)
        sys.stdout.flush()
    except BrokenPipeError:  # A reader such as `head` has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _table(episodes: Sequence[StoredEpisode]) -> Iterator[str]:
    rows = [
        {
            "model": episode.model or "",
            "group": "" if episode.model else str(episode.group),
            "task": episode.task_id,
            "type": episode.task_type or "",
            "result": episode.result,
            "reward": f"{episode.reward:.3g}",
            "advantage": "" if episode.advantage is None else f"{episode.advantage:+.2f}",
            "turns": str(len(episode.turns)),
            "causes": ", ".join(map(str, episode.causes)),
        }
        for episode in episodes
    ]
    widths = {
        name: max(len(name), longest)
        for name in (rows[0] if rows else ())
        if (longest := max(len(row[name]) for row in rows))
    }
    for row in [{name: name for name in widths}, *rows] if rows else ():
        yield "  ".join(row[name].ljust(width) for name, width in widths.items()).rstrip()


def _summary(chosen: Sequence[StoredEpisode], total: int) -> str:
    failures = [episode for episode in chosen if not episode.success]
    counts = Counter(str(cause) for episode in failures for cause in episode.causes)
    causes = ", ".join(f"{name} {count}" for name, count in counts.most_common())
    return f"{len(chosen)} of {total} episodes. {len(failures)} failed{causes and ': '}{causes}."


def _in_full(episode: StoredEpisode) -> Iterator[str]:
    source = episode.model or f"iteration {episode.iteration}, group {episode.group}"
    yield (
        f"=== Task {episode.task_id} ({source}): {episode.result}, reward {episode.reward:.3g}, "
        f"stop reason {episode.stop_reason}"
    )
    if episode.causes:
        yield f"Causes: {', '.join(map(str, episode.causes))}"
    turns = zip(episode.turns, new_messages(episode), strict=True)
    for number, (turn, messages) in enumerate(turns, start=1):
        yield f"\n--- Turn {number}: {', '.join(_notes(turn))}"
        yield from (f"[{message['role']}] {text_with_calls(message)}" for message in messages)
        if turn.reply is not None:
            yield f"[reply] {turn.reply}"
        for call in turn.calls:
            if call.result is not None:
                yield f"[{call.name or 'tool'} returned] {call.result}"
    if episode.ending:
        yield f"[ended with] {episode.ending}"
    if episode.error:
        yield f"[error] {episode.error}"
    yield ""


def _notes(turn: StoredTurn) -> Iterator[str]:
    yield f"reward {sum(turn.rewards.values()):.3g}"
    if turn.advantage is not None:
        yield f"advantage {turn.advantage:+.2f}"
    if turn.stop_reason in CUT_REPLIES:
        yield "cut off"
    elif not turn.valid:
        yield f"invalid. {turn.invalid_reason}".strip()
    yield from (f"{call.name or 'a tool'} failed" for call in turn.calls if call.failed)
