"""Checkpoints of one run. The caller picks a folder that is unique to its settings and inputs."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol, TypeVar

from pydantic import BaseModel

from trimtab.errors import DataError, SettingsError
from trimtab.files import read_json, remove, write_json
from trimtab.ranks import ALONE, Ranks
from trimtab.training.settings import CheckpointSettings

State = TypeVar("State", bound=BaseModel)


class Weights(Protocol):
    """An engine, or several."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


class Checkpoints:
    """A checkpoint appears by one rename, and the one before it goes only then."""

    def __init__(
        self,
        folder: Path,
        settings: CheckpointSettings,
        ranks: Ranks = ALONE,
        layout: Mapping[str, object] | None = None,
    ) -> None:
        """`layout` has the settings that decide how a checkpoint is sharded, by their keys."""
        self.folder, self.ranks, self._layout = folder, ranks, layout or {}
        self._time_share = settings.time_share
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return self.ranks.lead(lambda: time.monotonic() >= self._due_at)

    def save(self, step: int, weights: Weights, state: BaseModel) -> None:
        started = time.monotonic()
        with self.ranks.filling(self.ranks.lead(lambda: self._free_name(step))) as draft:
            weights.save(draft)
            if self.ranks.is_leader:
                write_json(draft / "state.json", state.model_dump(mode="json"))
                write_json(draft / "layout.json", self._layout)
        self.ranks.lead(self._keep_newest)
        self._due_at = started + (time.monotonic() - started) / self._time_share

    def restore(self, weights: Weights, kind: type[State]) -> State:
        """Loads the newest checkpoint's weights and gives its state, or else a new state."""
        if not (saved := self.ranks.lead(self._saved)):
            return kind()
        self._check_layout(read_json(saved[-1] / "layout.json"))
        try:
            weights.load(saved[-1])
            return kind.model_validate(read_json(saved[-1] / "state.json"))
        except Exception as error:  # Damaged files fail in torch and DeepSpeed in many ways.
            raise DataError(
                f"Cannot resume from {saved[-1]}: {error}. Delete {self.folder} to start over."
            ) from error

    def _check_layout(self, stored: Mapping[str, object]) -> None:
        if changed := [f"{k}: {was}" for k, was in stored.items() if self._layout.get(k) != was]:
            raise SettingsError(
                f"This run was begun with {', '.join(changed)}, and its checkpoint is sharded so. "
                f"Go back to that to resume it, or delete {self.folder} to start over."
            )

    def _free_name(self, step: int) -> Path:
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
