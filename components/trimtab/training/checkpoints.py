"""Checkpoints of one run. The caller picks a folder that is unique to its settings and inputs."""

import time
from pathlib import Path
from typing import Protocol, TypeVar

from pydantic import BaseModel

from trimtab.errors import DataError
from trimtab.files import atomically, read_json, remove, write_json
from trimtab.training.settings import CheckpointSettings

State = TypeVar("State", bound=BaseModel)


class Weights(Protocol):
    """An engine, or several."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...


class Checkpoints:
    """A checkpoint appears by one rename, and the one before it goes only then."""

    def __init__(self, folder: Path, settings: CheckpointSettings) -> None:
        self.folder = folder
        self._time_share = settings.time_share
        self._due_at = 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def save(self, step: int, weights: Weights, state: BaseModel) -> None:
        started = time.monotonic()
        with atomically(self.folder / f"step-{step:08d}") as draft:
            draft.mkdir()
            weights.save(draft)
            write_json(draft / "state.json", state.model_dump(mode="json"))
        for older in self._saved()[:-1]:
            remove(older)
        self._due_at = started + (time.monotonic() - started) / self._time_share

    def restore(self, weights: Weights, kind: type[State]) -> State:
        """Loads the newest checkpoint's weights and gives its state, or else a new state."""
        if not (saved := self._saved()):
            return kind()
        try:
            weights.load(saved[-1])
            return kind.model_validate(read_json(saved[-1] / "state.json"))
        except Exception as error:  # Damaged files fail in torch and DeepSpeed in many ways.
            raise DataError(
                f"Cannot resume from {saved[-1]}: {error}. Delete {self.folder} to start over."
            ) from error

    def _saved(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"))
