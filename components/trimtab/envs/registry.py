"""Finds an environment by name."""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from trimtab.envs.contract import Environment, EnvSettings
from trimtab.section import suggest

# Named by string, so that a stage's fingerprint covers only the environment in use.
BUILT_IN = {
    "frozenlake": "trimtab.envs.frozenlake:FrozenLake",
    "sokoban": "trimtab.envs.sokoban.env:Sokoban",
}


def find_environment(name: str) -> type[Environment]:
    if name not in BUILT_IN:
        raise ValueError(f"unknown environment '{name}'. {suggest(name, [*BUILT_IN])}")
    found: type[Environment] = resolve_name(BUILT_IN[name])
    return found


def read_env_settings(given: Mapping[str, Any]) -> EnvSettings:
    """The `env` section, checked against the keys of the environment that it names."""
    return find_environment(str(given["name"])).Settings.model_validate(dict(given))


def make_environment(settings: EnvSettings) -> Environment:
    return find_environment(settings.name)(settings)
