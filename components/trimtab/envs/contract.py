"""What an environment must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from trimtab.episodes import Message, Split, Task, ToolCall
from trimtab.errors import SettingsError
from trimtab.utils.settings import Endpoint, Section, find_endpoint


class EnvSettings(Section):
    """The `env` section. Each environment adds its own keys in a subclass."""

    name: str
    """A built-in environment, `my_env.py:MyEnv`, `package.module:MyEnv` or an entry point."""
    tasks: Path | dict[Split, Path] | None = None
    """A file of tasks in place of its own, or one each under `train`, `validation` and `test`."""

    def files(self) -> list[Path]:
        """The user's files that the environment reads. Editing one reruns the pipeline."""
        return []

    def code(self) -> list[str]:
        """Further code that it loads by name, as `file.py:Name`. Editing it reruns too."""
        return []

    def task_files(self) -> dict[Split | None, Path]:
        if isinstance(self.tasks, Path):
            return {None: self.tasks}
        return {split: path for split, path in (self.tasks or {}).items()}  # noqa: C416


@dataclass(frozen=True)
class Observation:
    text: str
    actions: tuple[str, ...] | None = None
    """The admissible actions, where they change from turn to turn."""
    state_key: str | None = None
    """Names the true state, where different states can look alike. The default is the text."""
    goal: str | None = None
    """What the first observation asks for. Every prompt shows it, whatever the history."""


@dataclass(frozen=True)
class Step:
    """What an action led to."""

    observation: Observation
    reward: float | Mapping[str, float] = 0.0
    """One number, which is named `env`, or several by name."""
    done: bool = False
    success: bool = False
    score: float | None = None
    """The environment's own measure of the result so far, if that is not the return."""
    void: bool = False
    """Ends the episode and keeps it out of the loss. Its return still counts in its group."""


class Environment(ABC):
    """An instance plays one episode. Making one should be cheap."""

    Settings: ClassVar[type[EnvSettings]] = EnvSettings
    version: str = "1"
    """Stored with every score. Raise it when the rules or the text change."""
    actions: tuple[str, ...] | None = None
    """The admissible actions, where they never change."""
    split_by: str = "id"
    """Tasks that agree in this field are too alike to be on different sides of the split."""
    deterministic: bool = True
    """One task, seed and list of actions give one outcome."""
    reward_names: ClassVar[tuple[str, ...]] = ("env",)
    """The names under which it pays."""
    reply_format: ClassVar[Literal["tags", "tools", "code"]] = "tags"
    """Defining `tools` makes it `tools`, which also suits a plain chat."""
    in_process: ClassVar[bool] = False
    """It is quick and cannot hang, crash or leak, so it needs no worker process."""
    endpoints: Mapping[str, Endpoint] = {}
    """The `endpoints` section. It is set after `__init__`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.tools is not Environment.tools:
            cls.reply_format = "tools"

    def __init__(self, settings: EnvSettings) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def instructions(self) -> str:
        """The rules, the same for every task."""

    def prepare(self) -> None:  # noqa: B027
        """Checks for what is missing and loads what episodes share, before workers are forked."""

    def tasks(self) -> Iterable[Task]:
        """Every task, always in the same order. It may repeat itself and need never end."""
        raise SettingsError(f"{self.settings.name} has no tasks of its own. Set env.tasks.")

    def notes_on_tasks(self) -> Iterable[str]:
        """Returns messages for the `tasks` stage to show, such as which tasks were left out."""
        return ()

    def read_task(self, record: dict[str, Any]) -> Task | None:
        """The task for a record of `env.tasks`, or None to leave it out.

        Its identity is its `id`, or else all of it.
        """
        given = record.get("id")
        return Task.of(**record) if given in (None, "") else Task(str(given), record)

    @abstractmethod
    def reset(self, task: Task, seed: int) -> Observation:
        """Starts the episode. The episodes of a group get one seed, and so share their luck."""

    @abstractmethod
    def step(self, action: str) -> Step:
        """Plays any text. An action that makes no sense uses up a turn; it is not an error."""

    def tools(self) -> Sequence[Callable[..., Any]]:
        """Functions that the model may call. Each returns its result, or a Step."""
        return ()

    def expert_action(self) -> str | ToolCall | None:
        """A good action in the current state, or None if the expert sees no way to win."""
        raise SettingsError(f"{self.settings.name} has no expert. Set collect.source to policy.")

    def ask(self, endpoint: str, model: str, messages: Sequence[Message], **options: Any) -> str:
        """What a chat model in `endpoints` replies, for an environment in which it plays a part."""
        from trimtab.utils.http import ChatClient, Client

        chat = ChatClient(Client(endpoint, find_endpoint(self.endpoints, endpoint)), model)
        return chat.ask(messages, lambda answer: answer.text, **options)

    def close(self) -> None:  # noqa: B027
        """Frees whatever the episode held."""


@contextmanager
def temporary_env(make_env: Callable[[], Environment]) -> Iterator[Environment]:
    """An instance that is only asked about itself, so its `close` may miss what `reset` opens."""
    env = make_env()
    try:
        yield env
    finally:
        with suppress(Exception):
            env.close()
