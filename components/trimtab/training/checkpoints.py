"""Saves and restores the checkpoints of one training run."""

import time
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.errors import DataError, SettingsError
from trimtab.training.settings import CheckpointSettings
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks
from trimtab.utils.files import read_json, remove, write_json

State = TypeVar("State", bound=BaseModel)
_SIZES = "sizes.json"


class Checkpointable(Protocol):
    """Saves and loads weights and optimizer state, as an `Engine` or a `Learner` does."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


class Checkpoints:
    """Manages the `step-N` folders of one run.

    A checkpoint is published by an atomic rename. The previous one is kept as a fallback, in case
    the newest is damaged later.
    """

    def __init__(
        self,
        folder: Path,
        settings: CheckpointSettings,
        ranks: Ranks = SINGLE_PROCESS,
        layout: Mapping[str, object] | None = None,
        callback: Callback = NO_CALLBACK,
    ) -> None:
        """Opens a checkpoint folder.

        Args:
            folder: Must be unique to the run's settings and inputs.
            settings: Says how much of the time may go to saving.
            ranks: The processes of the job, which must all make the same calls.
            layout: The settings that decide how a checkpoint is sharded, by their keys.
            callback: Is told when a damaged checkpoint is skipped.
        """
        self.folder, self.ranks, self._layout = folder, ranks, layout or {}
        self._time_share = settings.time_share
        self._due_at = 0.0
        self._callback = callback

    @property
    def is_due(self) -> bool:
        """Returns whether saving now would stay within `checkpoints.time_share`."""
        return self.ranks.run_on_rank0(lambda: time.monotonic() >= self._due_at)

    def save(self, step: int, weights: Checkpointable, state: BaseModel) -> None:
        """Saves the weights and the state, and deletes all but the previous checkpoint."""
        started = time.monotonic()
        self.ranks.run_on_rank0(self._keep_newest)  # First, so that there are never three.
        with self.ranks.atomic_dir(
            self.ranks.run_on_rank0(lambda: self._unused_name(step))
        ) as draft:
            weights.save(draft)
            self.ranks.gather(None)
            self.ranks.run_on_rank0(lambda: self._write_metadata(draft, state))
        self._due_at = started + (time.monotonic() - started) / self._time_share

    def restore(self, weights: Checkpointable, kind: type[State]) -> State:
        """Loads the newest intact checkpoint and returns its state. With none, returns `kind()`."""
        if not (saved := self.ranks.run_on_rank0(self._drop_damaged)):
            return kind()
        self._check_layout(read_json(saved[-1] / "layout.json"))
        try:
            weights.load(saved[-1])
            return kind.model_validate(read_json(saved[-1] / "state.json"))
        except Exception as error:  # Damaged files fail in torch and DeepSpeed in many ways.
            raise DataError(
                f"Cannot resume from {saved[-1]}: {error}. Delete it to go on from before it."
            ) from error

    def _write_metadata(self, draft: Path, state: BaseModel) -> None:
        write_json(draft / "state.json", state.model_dump(mode="json", by_alias=True))
        write_json(draft / "layout.json", self._layout)
        write_json(draft / _SIZES, _sizes(draft))

    def _drop_damaged(self) -> list[Path]:
        saved = self._saved()
        while saved and (damage := _find_damage(saved[-1])):
            damaged = saved.pop()
            start = saved[-1].name if saved else "the start of the stage"
            self._callback.on_message(f"{damaged} is damaged: {damage}. Going on from {start}.")
            remove(self.folder / "damaged")
            damaged.rename(self.folder / "damaged")
        return saved

    def _check_layout(self, stored: Mapping[str, object]) -> None:
        if changed := [f"{k}: {was}" for k, was in stored.items() if self._layout.get(k) != was]:
            raise SettingsError(
                f"This run was begun with {', '.join(changed)}, and its checkpoint is sharded so. "
                f"Go back to that to resume it, or delete {self.folder} to start over."
            )

    def _unused_name(self, step: int) -> Path:
        """A step may be saved twice, and replacing a folder leaves a moment without it."""
        name = f"step-{step:08d}"
        while (self.folder / name).exists():
            name += "+"
        return self.folder / name

    def _keep_newest(self) -> None:
        for older in self._saved()[:-1]:
            remove(older)

    def _saved(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"))


def saved_layout(folder: Path) -> dict[str, Any]:
    """Returns the layout of the run in this folder, or an empty one if there is no checkpoint."""
    return read_json(newest / "layout.json") if (newest := _newest_intact(folder)) else {}


def saved_state(folder: Path) -> dict[str, Any]:
    """Returns the state that the run in this folder would resume from, or an empty one."""
    return read_json(newest / "state.json") if (newest := _newest_intact(folder)) else {}


def keep_only_newest(folder: Path, required: Collection[str]) -> None:
    """Deletes a run's subfolders, except its newest checkpoint and those with these names."""
    newest = _newest_intact(folder)
    for each in list(folder.iterdir()):
        if each.is_dir() and each != newest and each.name not in required:
            remove(each)


def _newest_intact(folder: Path) -> Path | None:
    saved = sorted(folder.glob("step-*"), reverse=True)
    return next((each for each in saved if not _find_damage(each)), None)


def _sizes(folder: Path) -> dict[str, int]:
    files = filter(Path.is_file, folder.rglob("*"))
    return {str(file.relative_to(folder)): file.stat().st_size for file in files}


def _find_damage(checkpoint: Path) -> str | None:
    try:
        expected, found = read_json(checkpoint / _SIZES), _sizes(checkpoint)
    except DataError:
        return f"{_SIZES} cannot be read"
    for name, size in expected.items():
        if found.get(name) != size:
            return f"{name} has {found.get(name, 0)} of its {size} bytes"
    return None
