"""Imports logged conversations and API calls as episodes.

`messages` and `layouts` read every layout into one form, `api_calls` joins the calls of a
conversation, and `turns` builds the turns.
"""

import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import filterfalse
from pathlib import Path
from typing import Any, Self

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.chat.formats import TagFormat
from trimtab.datasets.importers.api_calls import group_calls, restore_history
from trimtab.datasets.importers.layouts import LoggedRecord, read_record
from trimtab.datasets.importers.messages import MARKED, TRUNCATED
from trimtab.datasets.importers.turns import build_turns
from trimtab.datasets.records import RecordError, read_records
from trimtab.datasets.storage import is_episode_file, read_episodes
from trimtab.episodes import Episode, StopReason, Turn
from trimtab.utils.hashing import derive_seed, digest

_MAX_NAMED_FIELDS = 60
# Inside a request, a response or a message, these say nothing about what is trained.
_BOOKKEEPING = re.compile(
    r".+\.(id|index|object|created|\w+_at|model(_name|_provider)?|\w*usage\w*|\w+_(count|duration)"
    r"|system_fingerprint|service_tier|billing|signature|encrypted_content|(top_)?logprobs"
    r"|(prompt_)?cache_\w+|stream(_options)?|store|user|temperature|top_[kp]|\w+_penalty|seed"
    r"|max_\w*tokens|stop_sequence)|response\.(parallel_tool_calls|tool_choice|text|truncation)"
)
_WHY_UNTRAINED = {MARKED: "the log marks them so", TRUNCATED: "they were cut off"}

# The records of one conversation, each with its line.
_Lines = list[tuple[int, LoggedRecord]]


@dataclass(frozen=True)
class Rejection:
    """Says which record of a log file was rejected, and why."""

    line: int
    reason: str
    details: str = ""

    @classmethod
    def of(cls, line: int, error: RecordError) -> Self:
        reason, _, details = str(error).partition(": ")
        return cls(line, reason, details)

    def __str__(self) -> str:
        return f"line {self.line}: {self.reason}" + (f" ({self.details})" if self.details else "")


def import_logs(
    path: Path, tags: TagFormat | None, callback: Callback = NO_CALLBACK
) -> Generator[tuple[int, Episode] | Rejection, None, None]:
    """Yields `(line, episode)` for each usable conversation, and a Rejection for other records.

    Args:
        path: A log file, or a Parquet file that `write_episodes` wrote.
        tags: As in `read_conversation`.
        callback: Is told at the end which fields were ignored, and which replies are not trained.
            If the generator is closed early, it is told this of the records so far.
    """
    if is_episode_file(path):
        yield from enumerate(read_episodes(path), start=1)
        return
    notes = _Notes()
    with suppress(GeneratorExit):
        yield from _import_episodes(path, tags, notes, callback)
    for note in notes.sentences(path):
        callback.on_message(note)


def _import_episodes(
    path: Path, tags: TagFormat | None, notes: "_Notes", callback: Callback
) -> Iterator[tuple[int, Episode] | Rejection]:
    first_lines: dict[int, int] = {}
    for lines in _read_conversations(path, callback):
        if isinstance(lines, Rejection):
            yield lines
            continue
        usable: _Lines = []
        turns: list[Turn] = []
        for line, record in lines:
            try:
                whole = restore_history(record, (each for _, each in reversed(usable)))
                turns += list(build_turns(whole, tags))
                usable.append((line, whole))
            except RecordError as error:
                yield Rejection.of(line, error)
        if not usable:
            continue
        try:
            records = [record for _, record in usable]
            episode = _build_episode(records, turns, [record for _, record in lines], tags)
            # Twins with different outcomes both stay, since the filters may keep only one.
            key = derive_seed(identity(episode), episode.success, episode.score)
            if key in first_lines:
                raise RecordError(f"duplicate: of line {first_lines[key]}")
        except RecordError as error:
            yield from (Rejection.of(line, error) for line, _ in usable)
            continue
        first_lines[key] = usable[0][0]
        notes.add(records)
        yield usable[0][0], episode


def read_conversation(record: Any, tags: TagFormat | None = None) -> Episode:
    """Converts one logged conversation or API call to an episode, or raises a RecordError.

    Args:
        record: A list of messages, or an object in any of the layouts in `docs/data.md`.
        tags: If given, ReAct replies are rewritten in this format, and other replies are not
            trained on.
    """
    records = [restore_history(read_record(record), ())]
    return _build_episode(records, list(build_turns(records[0], tags)), records, tags)


def _read_conversations(path: Path, callback: Callback) -> Iterator[_Lines | Rejection]:
    """Yields each conversation once its last record is read, so that only open ones take memory."""
    conversations: dict[int, list[int]] | None = None
    waiting: dict[int, dict[int, tuple[int, LoggedRecord]]] = {}
    for index, stored in enumerate(read_records(path, callback)):
        try:
            record = read_record(stored.read(), path.parent)
        except RecordError as error:
            yield Rejection.of(stored.line, error)
            continue
        if record.is_api_call and conversations is None:
            conversations = group_calls(_api_calls(path))
        members = (conversations or {}).get(index, [index])
        arrived = waiting.setdefault(members[0], {})
        arrived[index] = stored.line, record
        if len(arrived) == len(members):
            del waiting[members[0]]
            yield [arrived[member] for member in members]
    # The file changed between the two passes.
    for arrived in waiting.values():
        yield list(arrived.values())


def _api_calls(path: Path) -> Iterator[tuple[int, LoggedRecord]]:
    for index, stored in enumerate(read_records(path)):
        with suppress(RecordError):  # The other pass reports it.
            if (record := read_record(stored.read(), path.parent)).is_api_call:
                yield index, record


def _build_episode(
    records: Sequence[LoggedRecord],
    turns: Sequence[Turn],
    with_rejected: Sequence[LoggedRecord],
    tags: TagFormat | None,
) -> Episode:
    """Builds a conversation's episode. The outcome may be on a call that was itself rejected."""
    if not any(turn.train for turn in turns):
        raise RecordError(_why_nothing_is_trained(records, bool(tags and turns)))
    success = _last_given(record.success for record in with_rejected)
    score = _last_given(record.score for record in with_rejected)
    score = 1.0 if score is None else score
    prompts = [each["content"] for each in turns[-1].messages if each["role"] != "assistant"]
    task_id = _last_given(record.task_id or None for record in with_rejected)
    return Episode(
        task_id or f"log-{digest(prompts)}",
        tuple(turns),
        StopReason.DONE,
        score > 0 if success is None else success,
        score,
    )


def _last_given(values: Iterable[Any]) -> Any:
    return [None, *(value for value in values if value is not None)][-1]


def _why_nothing_is_trained(records: Sequence[LoggedRecord], needs_react: bool) -> str:
    if all(record.is_marked_bad for record in records):
        return f"{MARKED}: its label, weight or other mark says not to train on it"
    if {reply.untrained for record in records for reply in record.replies} == {TRUNCATED}:
        return f"{TRUNCATED}: its reply was cut off"
    if needs_react:
        return "not_react: no reply to train on has exactly one Action:"
    return "nothing_to_train: it has no assistant's reply to a user that counts for the loss"


def identity(episode: Episode) -> int:
    """Returns a hash that is equal for episodes that would train the same."""
    last = episode.turns[-1]
    turns = [(turn.observation_key, turn.reply, turn.train) for turn in episode.turns]
    return derive_seed(episode.task_id, turns, last.messages, last.tools)


@dataclass
class _Notes:
    """Collects what the user should know about the imported episodes, to say each thing once."""

    ignored: set[str] = field(default_factory=set)
    untrained: Counter[str] = field(default_factory=Counter)
    outcomes: Counter[str] = field(default_factory=Counter)
    """How many episodes have a `score`, only a `success`, or `none`."""

    def add(self, records: Sequence[LoggedRecord]) -> None:
        for record in records:
            if len(self.ignored) <= _MAX_NAMED_FIELDS:
                self.ignored.update(filterfalse(_BOOKKEEPING.fullmatch, record.ignored))
            self.untrained.update(reply.untrained for reply in record.replies)
        has_score = any(record.score is not None for record in records)
        has_success = any(record.success is not None for record in records)
        self.outcomes["score" if has_score else "success" if has_success else "none"] += 1

    def sentences(self, path: Path) -> Iterator[str]:
        if self.ignored:
            # The record's own fields come first, since they are the likeliest to matter.
            names = sorted(self.ignored, key=lambda name: ("." in name, name))
            more = " and more" if names[_MAX_NAMED_FIELDS:] else ""
            listed = ", ".join(name[:60] for name in names[:_MAX_NAMED_FIELDS])
            yield f"Ignored these fields of {path}: {listed}{more}."
        for reason, why in _WHY_UNTRAINED.items():
            if count := self.untrained[reason]:
                yield f"{count} of the replies are not trained on, because {why}."
        if 0 < self.outcomes["none"] < self.outcomes.total():
            yield (
                f"{self.outcomes['none']} of the episodes have no success, score or reward, "
                "unlike the others. They count as successes, with a score of 1."
            )
        if self.outcomes["success"] and self.outcomes["score"]:
            yield (
                f"{self.outcomes['success']} of the episodes say whether they succeeded but, "
                "unlike others, have no score or reward. They get a score of 1."
            )
