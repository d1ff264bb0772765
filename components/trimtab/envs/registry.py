"""Finds environment classes by name, and creates their instances."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import entry_points
from inspect import isabstract
from typing import Any

from trimtab.envs.contract import Environment, EnvSettings
from trimtab.errors import SettingsError
from trimtab.utils import plugins
from trimtab.utils.settings import Endpoint, suggest

ENTRY_POINTS = "trimtab.environments"
MIX = "mix"
"""The `env.name` of a mixture. It has no class, since each of its parts has its own."""
# References are strings, so that only the environment in use is imported.
BUILT_IN = {
    "agent": "trimtab.envs.agent:AgentTasks",
    "frozenlake": "trimtab.envs.frozenlake:FrozenLake",
    "sokoban": "trimtab.envs.sokoban.env:Sokoban",
    "bandit": "trimtab.envs.bandit:Bandit",
    "alfworld": "trimtab.envs.alfworld.env:Alfworld",
    "webshop": "trimtab.envs.webshop.env:WebShop",
    "math": "trimtab.envs.maths.env:Maths",
    "sql": "trimtab.envs.sql:Sql",
    "gymnasium": "trimtab.envs.adapters.gymnasium:GymnasiumAdapter",
    "openenv": "trimtab.envs.adapters.openenv:OpenEnvAdapter",
    "reasoning_gym": "trimtab.envs.adapters.reasoning_gym:ReasoningGym",
    "textarena": "trimtab.envs.adapters.textarena:TextArena",
}


@cache
def _installed() -> dict[str, str]:
    return {point.name: point.value for point in entry_points(group=ENTRY_POINTS)}


def env_reference(name: str) -> str:
    """Resolves an environment's name to `file.py:Class` or `package.module:Class`."""
    if ":" in name:
        return name
    if found := BUILT_IN.get(name) or _installed().get(name):
        return found
    hint = suggest(name, [*BUILT_IN, MIX, *_installed()])
    raise ValueError(f"unknown environment '{name}'. {hint} Name your own as my_env.py:MyEnv.")


def find_environment(name: str) -> type[Environment]:
    """Imports and returns the environment class for an `env.name`."""
    found = plugins.load(env_reference(name))
    if not (isinstance(found, type) and issubclass(found, Environment)):
        raise SettingsError(f"{name} should be a subclass of trimtab.Environment.")
    if isabstract(found):
        raise SettingsError(f"{name} lacks {', '.join(sorted(found.__abstractmethods__))}.")
    return found


def read_env_settings(given: Mapping[str, Any]) -> EnvSettings:
    """Validates the `env` section with the settings class of the environment that it names."""
    return find_environment(str(given["name"])).Settings.model_validate(dict(given))


@dataclass(frozen=True)
class EnvFactory:
    """Creates environment instances. It holds only data, so it can be pickled to a worker."""

    section: Mapping[str, Any]
    endpoints: Mapping[str, Endpoint] = field(default_factory=dict)

    @cached_property
    def _class_and_settings(self) -> tuple[type[Environment], EnvSettings]:
        return find_environment(self.section["name"]), read_env_settings(self.section)

    def __call__(self) -> Environment:
        env_class, settings = self._class_and_settings
        with plugins.wrap_errors(f"Cannot make {settings.name}"):
            env = env_class(settings)
        env.endpoints = self.endpoints
        return env

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.section, self.endpoints)
