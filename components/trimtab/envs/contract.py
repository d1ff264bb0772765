"""What an environment must do."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from trimtab.episodes import Task
from trimtab.errors import SettingsError
from trimtab.section import Section


class EnvSettings(Section):
    """The `env` section. Each environment adds its own keys in a subclass."""

    name: str
    """Which environment to play."""

    def files(self) -> list[Path]:
        """The user's files that the environment reads. Editing one reruns the pipeline."""
        return []


@dataclass(frozen=True)
class Observation:
    text: str
    actions: tuple[str, ...] | None = None
    """The admissible actions, where they change from turn to turn."""
    state_key: str | None = None
    """Names the true state, where different states can look alike. The default is the text."""


@dataclass(frozen=True)
class Step:
    """What an action led to."""

    observation: Observation
    reward: float | Mapping[str, float]
    """One number, or several by name, which are summed."""
    done: bool = False
    success: bool = False
    score: float | None = None
    """The environment's own measure of the result so far, if that is not the return."""


class Environment(ABC):
    """An instance plays one episode. One task, seed and list of actions give one outcome."""

    Settings: ClassVar[type[EnvSettings]] = EnvSettings
    version: ClassVar[str] = "1"
    """Stored with every score. Raise it when the rules or the text change."""
    actions: ClassVar[tuple[str, ...] | None] = None
    """The admissible actions, where they never change."""
    split_by: ClassVar[str] = "id"
    """Tasks that agree in this field are too alike to be on different sides of the split."""

    def __init__(self, settings: EnvSettings) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def instructions(self) -> str:
        """The rules, the same for every task."""

    @abstractmethod
    def tasks(self) -> Iterable[Task]:
        """Every task, always in the same order. It may repeat itself and need never end."""

    @abstractmethod
    def reset(self, task: Task, seed: int) -> Observation:
        """Starts the episode. The episodes of a group get one seed, and so share their luck."""

    @abstractmethod
    def step(self, action: str) -> Step:
        """Plays any text. An action that makes no sense uses up a turn; it is not an error."""

    def expert_action(self) -> str | None:
        """A good action in the current state, or None if the expert sees no way to win."""
        raise SettingsError(f"{self.settings.name} has no expert. Set collect.source to policy.")

    def close(self) -> None:  # noqa: B027
        """Frees whatever the episode held."""
