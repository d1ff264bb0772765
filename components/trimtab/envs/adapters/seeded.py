"""Defines the adapters' base class, in which a task is a seed and the return decides success."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any, cast

from pydantic import Field

from trimtab.envs.contract import Environment, EnvSettings
from trimtab.episodes import Task
from trimtab.utils.hashing import derive_seed

_SEED_RANGE = 2**31


class SeededSettings(EnvSettings):
    instructions: str = Field(min_length=1)
    """The rules, which the model reads in its system message."""
    success_return: float = 1.0
    """The return that counts as success, unless the environment reports `success` or
    `is_success`.
    """
    deterministic: bool = True
    """Whether the same seed and actions always give the same outcome."""


class SeededEnvironment(Environment):
    settings: SeededSettings

    def __init__(self, settings: SeededSettings) -> None:
        super().__init__(settings)
        self.deterministic = settings.deterministic
        self._return = 0.0
        self._state: object = None

    @property
    def instructions(self) -> str:
        return self.settings.instructions

    def tasks(self) -> Iterator[Task]:
        return (Task.of(seed=seed) for seed in count())

    def identify_state(self) -> object:
        return self._state

    def _begin_episode(self, task: Task) -> tuple[int, dict[str, Any]]:
        """Clears the return, and gives the seed and the task's other fields for the reset call."""
        self._return = 0.0
        fields = {k: v for k, v in task.data.items() if k.lower() not in ("id", "split", "type")}
        return int(fields.pop("seed", derive_seed(task.id) % _SEED_RANGE)), fields

    def _update_success(self, reward: float, info: Mapping[str, Any]) -> bool:
        """Adds `reward` to the return, and says whether the episode is now a success."""
        self._return += reward
        by_return = self._return >= self.settings.success_return
        # It is checked with the rest of the Step. `bool` would take the text "False" as true.
        return cast(bool, info.get("success", info.get("is_success", by_return)))
