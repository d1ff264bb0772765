"""Defines the interface that every environment implements."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from trimtab.episodes import Message, Split, Task, ToolCall
from trimtab.errors import SettingsError
from trimtab.images import Image, ImageBudget
from trimtab.utils.callables import Reference
from trimtab.utils.settings import Endpoint, Section, find_endpoint


class EnvSettings(Section):
    """Holds the `env` section of the settings.

    To add keys, subclass it with typed fields and set the subclass as `Environment.Settings`.
    """

    name: Reference
    """A built-in environment, `my_env.py:MyEnv`, `package.module:MyEnv` or an entry point."""
    tasks: Path | dict[Split, Path] | None = None
    """A task file to use in place of the environment's own tasks, or one file each under `train`,
    `validation` and `test`.
    """

    def files(self) -> list[Path]:
        """Returns the data files and folders that the environment reads, apart from task files.

        They are hashed, so editing one reruns the stages that use the environment.
        """
        return []

    def code(self) -> list[str]:
        """Returns references to other code that the environment loads, such as `file.py:Name`.

        That code is hashed, so editing it reruns the stages that use the environment.
        """
        return []

    def task_files(self) -> dict[Split | None, Path]:
        """Returns the files of `tasks` by split. A single file for all splits has the key None."""
        if isinstance(self.tasks, Path):
            return {None: self.tasks}
        return {split: path for split, path in (self.tasks or {}).items()}  # noqa: C416


@dataclass(frozen=True)
class Observation:
    """Holds what the environment shows the model before a turn."""

    text: str
    """The text that goes into the prompt."""
    actions: tuple[str, ...] | None = None
    """The admissible actions of this turn. None falls back to `Environment.actions`."""
    state_key: str | None = None
    """Identifies the underlying state, by which a step advantage groups turns. None leaves that to
    `Environment.identify_state`.
    """
    goal: str | None = None
    """The task's goal, set on the first observation. Every prompt of the episode includes it, even
    when the history is truncated.
    """
    images: Sequence[Any] = ()
    """The pictures that follow the text: PIL images, arrays, or PNG, JPEG or WebP files as bytes or
    paths. They are read at once, and one that is corrupt or too large ends the episode in an error.
    """

    def __post_init__(self) -> None:
        given: Any = () if self.images is None else self.images
        if not isinstance(given, list | tuple | deque | Iterator):
            given = [given]  # A single array would otherwise be read as one picture a row.
        images = tuple(map(ImageBudget().add, map(Image.of, given))) if given else ()
        object.__setattr__(self, "images", images)


@dataclass(frozen=True)
class Step:
    """Holds the result of one action.

    Rewards and the score must be finite numbers, and the flags booleans, 0 or 1. Anything else,
    such as the text "False", ends the episode in an error.
    """

    observation: Observation
    """What the model sees next."""
    reward: float | Mapping[str, float] = 0.0
    """The action's reward: one number, which gets the name `env`, or a mapping of named rewards.
    List such names in `Environment.reward_names`.
    """
    done: bool = False
    """Whether the episode has ended."""
    success: bool = False
    """Whether the task is solved. The episode takes the value of its last step."""
    score: float | None = None
    """The environment's own metric for the result so far, which is reported but not trained on.
    With None, the episode's score is the unweighted sum of the environment's rewards.
    """
    void: bool = False
    """Ends the episode and masks it out of the loss. Its return still counts in its group."""


class Environment(ABC):
    """The base class of environments.

    A subclass defines `instructions`, `reset` and `step`, and also `tasks` unless its tasks come
    from the `env.tasks` file. Trimtab creates an instance for each episode, so keep `__init__`
    cheap and do slow loading in `prepare`.

    Args:
        settings: The `env` section, as an instance of the class's `Settings`.
    """

    Settings: ClassVar[type[EnvSettings]] = EnvSettings
    """The class that validates the `env` section."""
    version: str = "1"
    """A label that is stored with every score. Change it when the rules or the text change."""
    actions: tuple[str, ...] | None = None
    """The admissible actions, if they are the same on every turn. None allows any text."""
    split_by: str = "id"
    """The task field whose hash decides the split. Tasks with equal values share a split."""
    deterministic: bool = True
    """Whether the same task, seed and actions always give the same outcome."""
    shows_images: bool = False
    """Whether observations hold pictures. Set it to have a text-only model refused at the start."""
    reward_names: ClassVar[tuple[str, ...]] = ("env",)
    """The names of the rewards that `step` and the tools return."""
    reply_format: ClassVar[Literal["tags", "tools", "code"]] = "tags"
    """How the model writes its actions. Defining `tools()` sets it to `tools`, which also suits a
    plain chat.
    """
    in_process: ClassVar[bool] = False
    """Whether to run without worker processes. Set it only if the environment is fast and cannot
    hang, crash or leak memory.
    """
    endpoints: Mapping[str, Endpoint] = {}
    """The `endpoints` section of the settings. Trimtab sets it after `__init__` returns."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.tools is not Environment.tools:
            cls.reply_format = "tools"

    def __init__(self, settings: EnvSettings) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def instructions(self) -> str:
        """The rules for the system message, which are the same for every task."""

    def prepare(self) -> None:  # noqa: B027
        """Checks dependencies and loads shared data, before the worker processes are forked.

        Episodes run on other instances, so keep what it loads in a module or on the class.
        """

    def tasks(self) -> Iterable[Task]:
        """Returns every task, always in the same order.

        The result may contain repeats and may be endless. Each task's data must be storable as
        JSON. This is not called when `env.tasks` is set.
        """
        raise SettingsError(f"{self.settings.name} has no tasks of its own. Set env.tasks.")

    def notes_on_tasks(self) -> Iterable[str]:
        """Returns messages for the `tasks` stage to show, such as which tasks were left out."""
        return ()

    def read_task(self, record: dict[str, Any]) -> Task | None:
        """Converts one record of an `env.tasks` file to a task.

        Args:
            record: The record's fields, without `split`.

        Returns:
            The task, or None to leave the record out. By default the task's data is the record,
            and its id is the record's `id` or else a hash of the whole record.
        """
        given = record.get("id")
        return Task.of(**record) if given in (None, "") else Task(str(given), record)

    @abstractmethod
    def reset(self, task: Task, seed: int) -> Observation:
        """Starts an episode.

        Args:
            task: The task to attempt.
            seed: The seed for all of the episode's randomness. All episodes of a group get the
                same seed, so that their returns differ only through the model's actions.

        Returns:
            The first observation.
        """

    @abstractmethod
    def step(self, action: str) -> Step:
        """Applies one action.

        Args:
            action: The action that was parsed from the model's reply. It can be any text. Respond
                to an invalid action with a Step, since an exception discards the whole episode.

        Returns:
            The next observation, the reward, and whether the episode has ended.
        """

    def tools(self) -> Sequence[Callable[..., Any]]:
        """Returns the functions that the model may call as tools.

        Each needs typed arguments and a docstring, from which its schema is built. It may also be
        a `functools.partial` or a callable object. It returns text, a value that JSON can hold, an
        Observation to show pictures, or a Step to give a reward or end the episode.
        """
        return ()

    def identify_state(self) -> object:
        """Returns what tells the current state from the task's other states, for step advantages.

        It is called after `reset`, and after each turn that ran an action or a tool and did not end
        the episode. Two states should be equal only if the same actions would earn the same from
        both.

        Returns:
            Text, or a value that JSON can hold. With None, the state key is the last observation
            in the `tags` format, and otherwise a hash of all actions and their results so far.
        """
        return None

    def expert_action(self) -> str | ToolCall | None:
        """Returns a good action for the current state, or None if the expert cannot succeed.

        Implement it to collect demonstrations with `collect.source: expert`.
        """
        raise SettingsError(f"{self.settings.name} has no expert. Set collect.source to policy.")

    def ask(self, endpoint: str, model: str, messages: Sequence[Message], **options: Any) -> str:
        """Calls a chat model, for example to simulate a user.

        Args:
            endpoint: The name of an OpenAI-compatible endpoint in the `endpoints` section.
            model: The model's name at that endpoint.
            messages: The chat so far, each message with a `role` and `content`.
            **options: More fields of the request, such as `temperature`.

        Returns:
            The text of the reply.
        """
        from trimtab.utils.http import ChatClient, Client

        chat = ChatClient(Client(endpoint, find_endpoint(self.endpoints, endpoint)), model)
        return chat.ask(messages, lambda completion: completion.text, **options)

    def close(self) -> None:  # noqa: B027
        """Releases the episode's resources."""


@contextmanager
def temporary_env(make_env: Callable[[], Environment]) -> Iterator[Environment]:
    """Yields an environment for reading its tasks or attributes, without running an episode.

    Errors from `close` are ignored, because it may expect `reset` to have been called.
    """
    env = make_env()
    try:
        yield env
    finally:
        with suppress(Exception):
            env.close()
