"""Reads the `env` section, which names one environment or lists the parts of a mixture."""

import re
from pathlib import Path
from typing import Any, Self

from pydantic import (
    Field,
    PositiveFloat,
    SerializeAsAny,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trimtab.chat.settings import PromptSettings
from trimtab.datasets.settings import DemoThresholds, RolloutThresholds, TaskSettings
from trimtab.envs.agent import AgentSettings
from trimtab.envs.contract import EnvSettings
from trimtab.envs.registry import MIX, find_environment, read_env_settings
from trimtab.rollout.settings import CollectSettings, RewardSettings, RolloutSettings
from trimtab.utils.callables import to_reference
from trimtab.utils.settings import Section

AGENT_DEFAULTS: dict[str, dict[str, Any]] = {
    "rollout": {"max_turns": 30, "max_prompt_tokens": 4096},
    "workers": {"episodes": 64},  # Each holds a copy of the agent.
}
"""The defaults that differ for `env.name: agent`."""

_PART_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}")
_KEYS_OF_A_SOURCE = ("teacher", "logs", "replies", "constrained")


class WithEnv(Section):
    """The base class of settings whose `prompt` and `rewards` depend on their `env`."""

    @field_validator("env", mode="before", check_fields=False)
    @classmethod
    def _use_the_environments_own_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if not given.get("name"):
            return {}  # Validating this reports the missing name.
        if given["name"] != MIX:
            return read_env_settings(given | {"name": to_reference(given["name"])})
        if cls is PartSettings:
            raise ValueError("a part cannot be a mixture. List its parts beside the others.")
        return MixSettings.model_validate(given)

    @field_validator("prompt", mode="before", check_fields=False)
    @classmethod
    def _take_the_environments_format(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, PromptSettings):
            given = given.model_dump(exclude_unset=True)
        if "env" not in info.data or not isinstance(given := given or {}, dict):
            return given
        if (name := info.data["env"].name) == MIX:
            return given
        needed = find_environment(name).reply_format
        if given.get("format", needed) != needed:
            raise ValueError(f"{name} needs the {needed} format. Leave 'format' out")
        return given | {"format": needed}

    @field_validator("rewards", "endpoints", mode="before", check_fields=False)
    @classmethod
    def _allow_an_empty_section(cls, given: Any) -> Any:
        return {} if given is None else given


class PartSettings(WithEnv):
    """Configures one part of a mixture. Once read, its sections include the top-level keys."""

    weight: PositiveFloat = 1.0
    """The part's share of the training groups is its weight over the sum of all weights."""
    env: SerializeAsAny[EnvSettings]
    """The `env` section that would train this part alone."""
    prompt: PromptSettings = Field(default=PromptSettings(), validate_default=True)
    """Keys that replace those of the top-level section, for this part."""
    rollout: RolloutSettings = RolloutSettings()
    """Likewise, except for `temperature` and `max_error_share`, which all parts share."""
    rewards: dict[str, RewardSettings] = Field(default={})
    """Rewards that are added to the top-level ones, or replace those of the same name."""
    tasks: TaskSettings = TaskSettings()
    """Keys that replace those of the top-level section, for this part."""
    collect: CollectSettings = CollectSettings()
    """Likewise. Another `source` inherits no `teacher`, `replies` or `constrained`."""
    validate_demos: DemoThresholds = DemoThresholds()
    """Keys that replace those of the top-level section, for this part."""
    validate_rollouts: RolloutThresholds = RolloutThresholds()
    """Keys that replace those of the top-level section, for this part."""


PART_SECTIONS = tuple(name for name in PartSettings.model_fields if name != "weight")
"""The sections that each part of a mixture has for itself."""


class MixSettings(EnvSettings):
    """Holds the `env` section of a mixture."""

    parts: dict[str, PartSettings]

    @field_validator("parts", mode="before")
    @classmethod
    def _has_named_parts(cls, given: Any) -> Any:
        if not given or not isinstance(given, dict):
            raise ValueError(
                "should name one or more parts, as in {lake: {env: {name: frozenlake}}}"
            )
        for name in given:
            if not (isinstance(name, str) and _PART_NAME.fullmatch(name)):
                raise ValueError(
                    f"{name!r:.80} cannot name a part. Use a text of up to 64 letters, digits, "
                    "'_' and '-'."
                )
        return dict(sorted(given.items()))  # Their order in the file must change no result.

    @model_validator(mode="after")
    def _has_no_tasks_of_its_own(self) -> Self:
        if self.tasks:
            raise ValueError("a mixture has no task file. Set env.parts.NAME.env.tasks.")
        return self

    def files(self) -> list[Path]:
        return [path for part in self.parts.values() for path in part.env.files()]


def is_agent(given: Any) -> bool:
    """Says whether settings that are not validated yet have an agent as their `env`."""
    match given:
        case {"env": {"name": "agent"} | AgentSettings()}:
            return True
    return False


def inherit_sections(part: Any, top: dict[str, Any]) -> Any:
    """Fills a part's sections with the top-level keys that it does not set, before validation."""
    if not isinstance(part, dict):
        return part
    sections = {}
    for name in PART_SECTIONS:
        own, shared = _as_keys(part.get(name)), _as_keys(top.get(name))
        if name == "env" or not (isinstance(own, dict) and isinstance(shared, dict)):
            continue
        if isinstance(default := PartSettings.model_fields[name].default, Section):
            # A misspelt top-level key is reported once, where it stands.
            shared = {key: shared[key] for key in shared if key in type(default).model_fields}
        if (
            name == "collect"
            and "source" in own
            and own["source"] != shared.get("source", "policy")
        ):
            shared = {key: shared[key] for key in shared if key not in _KEYS_OF_A_SOURCE}
        sections[name] = (AGENT_DEFAULTS.get(name, {}) if is_agent(part) else {}) | shared | own
    return part | sections


def explain_inheritance(problem: str, given: Any) -> str:
    """Adds a sentence to a part's problem for each key in it that came from the top level."""
    found = re.match(r"env\.parts\.([\w-]+)[.:]", problem)
    match given:
        case {"env": {"parts": dict(parts)}} if found and isinstance(parts.get(found[1]), dict):
            part, words = found[1], set(re.findall(r"\w+", problem[found.end() :]))
        case _:
            return problem
    for name in PART_SECTIONS:
        own, shared = _as_keys(parts[part].get(name)), _as_keys(given.get(name))
        if name == "env" or not (
            name in words and isinstance(own, dict) and isinstance(shared, dict)
        ):
            continue
        for key in sorted(words & shared.keys() - own.keys()):
            problem = (
                f"{problem.removesuffix('.')}. The part inherits the top-level {name}.{key}. "
                f"Set env.parts.{part}.{name}.{key}, or move the key to the parts that need it."
            )
    return problem


def _as_keys(section: Any) -> Any:
    if isinstance(section, Section):
        return section.model_dump(exclude_unset=True)
    return {} if section is None else section
