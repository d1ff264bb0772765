"""What the adapters share: a task is a seed, and success is read from the rewards."""

from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

from pydantic import Field

from trimtab.envs.contract import Environment, EnvSettings
from trimtab.episodes import Task
from trimtab.utils.hashing import derive_seed

_SEEDS = 2**31


class SeededSettings(EnvSettings):
    instructions: str = Field(min_length=1)
    """The rules, for the model to read."""
    success_return: float = 1.0
    """The return that wins an episode, unless the environment reports `success` or `is_success`."""
    deterministic: bool = True
    """False if one seed and list of actions can give different outcomes."""


class SeededEnvironment(Environment):
    settings: SeededSettings

    def __init__(self, settings: SeededSettings) -> None:
        super().__init__(settings)
        self.deterministic = settings.deterministic
        self._return = 0.0

    @property
    def instructions(self) -> str:
        return self.settings.instructions

    def tasks(self) -> Iterator[Task]:
        return (Task.of(seed=seed) for seed in count())

    def _start(self, task: Task) -> tuple[int, dict[str, Any]]:
        """The seed, and the task's other fields, which go to the reset."""
        self._return = 0.0
        fields = {name: task.data[name] for name in task.data.keys() - {"id", "split", "type"}}
        return int(fields.pop("seed", derive_seed(task.id) % _SEEDS)), fields

    def _has_won(self, reward: float, reported: Mapping[str, Any]) -> bool:
        self._return += reward
        by_return = self._return >= self.settings.success_return
        return bool(reported.get("success", reported.get("is_success", by_return)))
