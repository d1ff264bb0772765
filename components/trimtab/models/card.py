"""Defines the files that hold a model folder's prompt format and provenance."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from trimtab.chat.settings import PromptSettings
from trimtab.errors import DataError
from trimtab.utils.files import read_json, write_json

CARD_NAME = "trimtab.json"
_TRAINED_ON_NAME = "trained_on.json"


class ModelCard(BaseModel):
    """Describes a trained model. It has no time or run id, so equal runs write equal folders."""

    prompt: PromptSettings
    system: str = ""
    tools: tuple[dict[str, Any], ...] = ()
    """The system message and the tools' schemas, as its prompts had them."""
    stage: str
    key: str
    """A hash of the stage's settings, inputs and user's files. It tags the MLflow run."""
    settings: dict[str, Any]
    inputs: dict[str, str]
    """A hash of each file that the stage read."""
    iteration: int | None = None
    """The RL iteration that these weights are from."""

    def write(self, folder: Path) -> None:
        write_json(folder / CARD_NAME, self.model_dump(mode="json"))

    @classmethod
    def read(cls, folder: Path) -> Self:
        try:
            return cls.model_validate(read_json(folder / CARD_NAME))
        except ValidationError as error:
            raise DataError(f"{folder / CARD_NAME} is not a model card: {error}") from error


class TrainedOn(BaseModel):
    """Holds a hash of each task and demonstration that a model or its ancestors trained on."""

    tasks: set[str] = set()
    demos: set[str] = set()

    def plus(self, tasks: Iterable[str] = (), demos: Iterable[str] = ()) -> Self:
        return type(self)(tasks=self.tasks.union(tasks), demos=self.demos.union(demos))

    def write(self, folder: Path) -> None:
        write_json(folder / _TRAINED_ON_NAME, {name: sorted(hashes) for name, hashes in self})

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Reads a model folder's list. It is empty for a folder that has none."""
        path = folder / _TRAINED_ON_NAME
        try:
            return cls.model_validate(read_json(path) if path.exists() else {})
        except ValidationError as error:
            raise DataError(f"{path} is not a list of training data: {error}") from error
