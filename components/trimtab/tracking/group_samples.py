"""Keeps a few groups of each RL iteration, with their rewards and advantages.

The files are no output of the `rl` stage, since DVC deletes those before a resume. Each is named
after its iteration's record instead. A reader starts from `rl.jsonl`, and so never gets the groups
of another run, or of an iteration that a crash undid.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trimtab.callbacks import Callback
from trimtab.episodes import Group
from trimtab.tracking.settings import TrackingSettings
from trimtab.tracking.stored_episodes import StoredEpisode, read_stored, to_stored, write_stored
from trimtab.utils.files import remove
from trimtab.utils.hashing import digest


class GroupSamples(Callback):
    """Writes the first groups of each iteration to a folder. Only rank 0 may have one."""

    def __init__(self, folder: Path, settings: TrackingSettings) -> None:
        self._folder, self._settings = folder, settings

    def on_groups(self, metrics: Mapping[str, Any], groups: Sequence[Group]) -> None:
        if sample := groups[: self._settings.groups_per_iteration]:
            stored = to_stored(sample, self._settings.episode_text, iteration=metrics["iteration"])
            write_stored(_path(self._folder, metrics), stored)


def read_sample(folder: Path, record: Mapping[str, Any]) -> list[StoredEpisode]:
    """Returns the stored episodes of the iteration with this line of `rl.jsonl`, if any."""
    path = _path(folder, record)
    return read_stored(path) if path.exists() else []


def read_spread_samples(
    folder: Path, records: Sequence[Mapping[str, Any]], count: int
) -> Iterator[StoredEpisode]:
    """Yields the stored episodes of up to `count` evenly spaced iterations, the last among them."""
    for record in records[:: -max(math.ceil(len(records) / count), 1)][::-1]:
        yield from read_sample(folder, record)


def remove_other_samples(folder: Path, records: Sequence[Mapping[str, Any]]) -> None:
    """Deletes the files that belong to none of these iterations."""
    for path in set(folder.glob("*")) - {_path(folder, record) for record in records}:
        remove(path)


def _path(folder: Path, record: Mapping[str, Any]) -> Path:
    # Two runs may sample the same episodes, but never in exactly the same time.
    return folder / f"{record['iteration']:05d}-{digest(record.get('seconds_rollout'))}.jsonl"
