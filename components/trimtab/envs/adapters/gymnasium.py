"""Adapts a Gymnasium environment whose action space is discrete or text."""

import re
from contextlib import closing
from typing import Any, Literal

from pydantic import Field
from pydantic_core import to_jsonable_python

from trimtab.envs.adapters.seeded import SeededEnvironment, SeededSettings
from trimtab.envs.contract import Observation, Step
from trimtab.envs.extras import library_version, require_extra
from trimtab.episodes import Task
from trimtab.errors import SettingsError
from trimtab.utils import plugins
from trimtab.utils.callables import IN_MEMORY, Reference
from trimtab.utils.hashing import digest

_HIGHLIGHT = re.compile(r"(?:\x1b\[[\d;]*m)+([^\x1b]*)(?:\x1b\[0m)+")


class GymnasiumSettings(SeededSettings):
    id: Reference
    """An id for `gymnasium.make`, or `file.py:Class`."""
    kwargs: dict[str, Any] = Field(default={})
    """Keyword arguments for creating the environment."""
    actions: tuple[str, ...] | None = None
    """The names of a discrete space's actions, in order. A text space needs none."""
    view: Literal["observation", "render"] = "observation"
    """Shows the observation as text, or the `ansi` rendering with its highlights in brackets."""

    def code(self) -> list[str]:
        return [self.id] if ":" in self.id else []


class GymnasiumAdapter(SeededEnvironment):
    Settings = GymnasiumSettings
    settings: GymnasiumSettings
    _env: Any = None

    def __init__(self, settings: GymnasiumSettings) -> None:
        super().__init__(settings)
        require_extra("gymnasium", "gymnasium")
        self.actions = settings.actions
        self.version = f"{self.version}+gymnasium-{library_version('gymnasium')}"

    def prepare(self) -> None:
        from gymnasium.spaces import Discrete, Text

        with closing(self._make()) as env:
            space = env.action_space
        if not isinstance(space, Discrete | Text):
            raise SettingsError(
                f"{self.settings.id} has the action space {space}. Only Discrete and Text work."
            )
        if len(self.actions or ()) != (count := getattr(space, "n", 0)):
            raise SettingsError(f"env.actions should have {count} names, for the actions {space}.")

    def reset(self, task: Task, seed: int) -> Observation:
        self._env = self._env or self._make()
        task_seed, options = self._begin_episode(task)
        observation, info = self._env.reset(seed=task_seed, options=options or None)
        self._observation = self._observe(observation)
        self._state = self._identify(observation, info)
        return self._observation

    def step(self, action: str) -> Step:
        if self.actions and action not in self.actions:
            return Step(self._observation)
        move = self._env.action_space.start + self.actions.index(action) if self.actions else action
        observation, reward, terminated, truncated, info = self._env.step(move)
        self._observation = self._observe(observation)
        self._state = self._identify(observation, info)
        success = self._update_success(float(reward), info)
        return Step(self._observation, float(reward), terminated or truncated, success)

    def close(self) -> None:
        if self._env:
            self._env.close()

    def _make(self) -> Any:
        import gymnasium

        name, rendering = self.settings.id, self.settings.view == "render"
        kwargs: dict[str, Any] = {"render_mode": "ansi"} if rendering else {}
        kwargs |= self.settings.kwargs
        # Gymnasium has its own `module:id` form, which registers the id on import.
        is_id = ":" not in name or not _names_a_callable(name)
        return gymnasium.make(name, **kwargs) if is_id else plugins.load(name)(**kwargs)

    def _identify(self, observation: Any, info: dict[str, Any]) -> object:
        from gymnasium.spaces import Discrete

        if "state_key" in info:
            return _to_json(info["state_key"])
        # A rendering may show the last action too, so a numbered state goes by its number alone.
        if isinstance(self._env.observation_space, Discrete):
            return int(observation)
        if isinstance(observation, str) and self.settings.view == "observation":
            return None
        return digest([self._observation.text, _to_json(observation)])  # `str` cuts long arrays.

    def _observe(self, observation: Any) -> Observation:
        if self.settings.view == "render":
            return Observation(_HIGHLIGHT.sub(r"[\1]", self._env.render()).strip("\n"))
        return Observation(str(observation))


def _to_json(value: Any) -> Any:
    def convert(each: Any) -> Any:
        return each.tolist() if hasattr(each, "tolist") else str(each)

    return to_jsonable_python(value, fallback=convert, bytes_mode="hex")


def _names_a_callable(reference: str) -> bool:
    source, _, name = reference.rpartition(":")
    is_own = source == IN_MEMORY or source.endswith(".py")
    return is_own or callable(getattr(plugins.load_module(source), name, None))
