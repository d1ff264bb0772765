"""The folder in which a stage keeps what it needs to resume."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self
from uuid import uuid4

from trimtab.files import read_json, remove, write_json
from trimtab.stages.context import Context
from trimtab.stages.graph import inputs_of

_ATTEMPT = "attempt.json"
_MAKERS = {"data/demos/episodes.parquet": "collect", "models/sft": "sft", "models/rl": "rl"}


@dataclass(frozen=True)
class Attempt:
    folder: Path
    id: str
    """Written before the MLflow run is made, so that no crash can lose the way back to it."""

    @classmethod
    def begin(cls, context: Context) -> Self:
        folder = context.workspace.state / "checkpoints" / f"{context.stage}-{context.key}"
        if not (folder / _ATTEMPT).exists():
            write_json(folder / _ATTEMPT, {"id": uuid4().hex, "finished": False})
        return cls(folder, read_json(folder / _ATTEMPT)["id"])

    def finish(self) -> None:
        """The checkpoints stay for now: a kill may yet come before DVC has recorded the outputs."""
        write_json(self.folder / _ATTEMPT, {"id": self.id, "finished": True})


def forget_finished_attempts(context: Context) -> None:
    """Frees the checkpoints behind what this stage reads. Unfinished ones stay."""
    for path in inputs_of(context.stage):
        if maker := _MAKERS.get(path):
            for file in context.workspace.state.glob(f"checkpoints/{maker}-*/{_ATTEMPT}"):
                if read_json(file)["finished"]:
                    remove(file.parent)
