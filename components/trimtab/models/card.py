"""Defines the files that hold a model folder's prompt format and provenance."""

from collections.abc import Iterable
from operator import not_
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from trimtab.chat.settings import PromptSettings
from trimtab.errors import DataError
from trimtab.utils.files import read_json, write_json
from trimtab.utils.settings import choose_part

CARD_NAME = "trimtab.json"
_TRAINED_ON_NAME = "trained_on.json"


class PromptCard(BaseModel):
    """Describes the prompts of one environment."""

    prompt: PromptSettings
    system: str = ""
    tools: tuple[dict[str, Any], ...] = ()
    """The system message and the tools' schemas, as its prompts had them."""


class ModelCard(PromptCard):
    """Describes a trained model. It has no time or run id, so equal runs write equal folders."""

    stage: str
    key: str
    """A hash of the stage's settings, inputs and user's files. It tags the MLflow run."""
    settings: dict[str, Any]
    inputs: dict[str, str]
    """A hash of each file that the stage read."""
    iteration: int | None = None
    """The RL iteration that these weights are from."""
    parts: dict[str, PromptCard] = Field(default={}, exclude_if=not_)
    """The prompts of each part, if it was trained on a mixture."""

    def for_part(self, name: str | None, option: str) -> Self:
        """Returns the card as if the model had been trained on one part alone.

        Args:
            name: The part, which only a mixture of several needs.
            option: How a user names a part, for the error message.
        """
        if not (name := choose_part(self.parts or [""], name, option)):
            return self
        settings = self.settings | self.settings["env"]["parts"][name]
        return self.model_copy(update=dict(self.parts[name]) | {"settings": settings, "parts": {}})

    def prompt_for(self, part: str, env: str) -> PromptSettings | None:
        """Returns the prompt settings to use in a part, or in a run's only environment, if known.

        Args:
            part: The name of the part, or "" for a run with one environment.
            env: Its `env.name`, by which a part is recognised under another name.
        """
        cards = {name: self.for_part(name, "") for name in self.parts or [""]}
        if part in cards:
            return cards[part].prompt
        same = [card for card in cards.values() if card.settings.get("env", {}).get("name") == env]
        return same[0].prompt if len(same) == 1 else None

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
