"""The settings and tasks of `env.name: agent`. `trimtab.harness` runs its episodes."""

import shlex
from pathlib import Path
from typing import NoReturn, Self

from pydantic import Field, model_validator

from trimtab.envs.contract import Environment, EnvSettings
from trimtab.episodes import Task
from trimtab.errors import SettingsError
from trimtab.utils.callables import Reference
from trimtab.utils.settings import Command

_SCRIPT_SUFFIXES = (".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")
_SHELL_OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>", "2>&1"}


class AgentSettings(EnvSettings):
    run: Reference | None = None
    """`file.py:function`, plain or async. It gets the task's record, and returns any result."""
    command: Command | None = None
    """A program in place of `run`. It reads the record as JSON on standard input, and prints its
    result."""
    check: Reference | None = None
    """`file.py:function`. It gets the record and the result, and returns a bool, a number, or a
    mapping of named numbers with `success`. Without it, the result itself is read in that way."""
    success_return: float = 1.0
    """If the check returns one number, the episode succeeds from this value on."""
    crash_reward: float = 0.0
    """The reward of an agent that crashes on a reply. Keep it at or below the check's lowest."""
    forward: dict[str, str] = Field(default={})
    """Model names whose calls are not trained on, each with the entry of `endpoints` that answers
    them. Any other name reaches the policy."""
    data: tuple[Path, ...] = ()
    """Files and folders that the agent reads, such as prompts. Editing one reruns the stages."""

    @model_validator(mode="after")
    def _has_an_agent_and_tasks(self) -> Self:
        if (self.run is None) == (self.command is None):
            raise ValueError("give the agent as 'run: FILE.py:FUNCTION' or as 'command', not both")
        # Quotes are kept, since a quoted operator is an ordinary argument.
        for word in _SHELL_OPERATORS.intersection(shlex.split(self.command or "", posix=False)):
            raise ValueError(f"'command' runs without a shell, so put its '{word}' in a script")
        if self.tasks is None:
            raise ValueError("an agent needs 'tasks', a file with one record for each task")
        return self

    def code(self) -> list[str]:
        scripts = [f"{path}:main" for path in self._command_files() if path.suffix == ".py"]
        return [*filter(None, (self.run, self.check)), *scripts]

    def files(self) -> list[Path]:
        words = shlex.split(self.command or "")
        scripts = [
            path
            for path in self._command_files()
            if path.suffix in _SCRIPT_SUFFIXES or words[0] == f"./{path}"
        ]
        return [*self.data, *scripts]

    def _command_files(self) -> list[Path]:
        paths = map(Path, shlex.split(self.command or ""))
        return [path for path in paths if len(path.name) < 256 and path.is_file()]


class AgentTasks(Environment):
    """Gives the tasks of a user's agent. It takes no steps, since the agent has its own loop."""

    Settings = AgentSettings
    instructions = ""
    reply_format = "tools"
    deterministic = False

    def reset(self, task: Task, seed: int) -> NoReturn:
        self.step("")

    def step(self, action: str) -> NoReturn:
        raise SettingsError("An agent runs its own loop, so Trimtab cannot step through it.")
