"""Streams a file of logs as episodes, and accounts for every record."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from trimtab.datasets.conversations import read_conversation
from trimtab.datasets.records import RecordError, read_records
from trimtab.datasets.storage import holds_episodes, read_episodes
from trimtab.episodes import Episode
from trimtab.hashing import derive_seed
from trimtab.policy.formats import TagFormat


@dataclass(frozen=True)
class Rejection:
    line: int
    reason: str
    details: str = ""

    def __str__(self) -> str:
        return f"line {self.line}: {self.reason}" + (f" ({self.details})" if self.details else "")


def import_logs(path: Path, tags: TagFormat | None) -> Iterator[tuple[int, Episode] | Rejection]:
    """For each record, its line and its episode, or why there is none."""
    if holds_episodes(path):
        yield from enumerate(read_episodes(path), start=1)
        return
    first_lines: dict[int, int] = {}
    for record in read_records(path):
        try:
            episode = read_conversation(record.read(), tags)
        except RecordError as error:
            reason, _, details = str(error).partition(": ")
            yield Rejection(record.line, reason, details)
            continue
        key = derive_seed(episode.task_id, [turn.reply for turn in episode.turns])
        if key in first_lines:
            yield Rejection(record.line, "duplicate", f"of line {first_lines[key]}")
        else:
            first_lines[key] = record.line
            yield record.line, episode
