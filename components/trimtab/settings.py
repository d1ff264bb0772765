"""`params.yaml`, composed of the sections that each part declares beside its own code."""

from pathlib import Path
from typing import Any, Self

from pydantic import (
    NonNegativeInt,
    SerializeAsAny,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import YAMLError

from trimtab.datasets.settings import DemoThresholds, RolloutThresholds, TaskSettings
from trimtab.envs.contract import EnvSettings
from trimtab.envs.registry import read_env_settings
from trimtab.errors import SettingsError
from trimtab.evaluation.settings import EvaluationSettings
from trimtab.files import read_text
from trimtab.policy.settings import ComputeSettings, ModelSettings, PromptSettings
from trimtab.rollout.settings import CollectSettings, RolloutSettings
from trimtab.section import Section
from trimtab.tracking.settings import RegistrySettings, is_movable_version
from trimtab.training.settings import CheckpointSettings, RlSettings, SftSettings


class Settings(Section):
    seed: NonNegativeInt = 0
    """Seeds every draw but the task lists, which never change with it."""
    model: ModelSettings
    env: SerializeAsAny[EnvSettings]
    prompt: PromptSettings = PromptSettings()
    rollout: RolloutSettings = RolloutSettings()
    tasks: TaskSettings = TaskSettings()
    collect: CollectSettings = CollectSettings()
    validate_demos: DemoThresholds = DemoThresholds()
    sft: SftSettings = SftSettings()
    validate_rollouts: RolloutThresholds = RolloutThresholds()
    rl: RlSettings = RlSettings()
    evaluate: EvaluationSettings = EvaluationSettings()
    registry: RegistrySettings = RegistrySettings()
    compute: ComputeSettings = ComputeSettings()
    checkpoints: CheckpointSettings = CheckpointSettings()

    @field_validator("env", mode="before")
    @classmethod
    def _use_the_environments_own_keys(cls, given: Any) -> Any:
        return read_env_settings(given) if isinstance(given, dict) and "name" in given else given

    @model_validator(mode="after")
    def _pin_the_starting_model(self) -> Self:
        if is_movable_version(self.model.name):
            raise ValueError(
                f"model.name '{self.model.name}' can move, so a run from it could not be "
                "reproduced. Name a version: models:/NAME/3."
            )
        return self


def load_settings(path: Path) -> Settings:
    return check_settings(parse_yaml(read_text(path), path.name), path.name)


def parse_yaml(text: str, where: str, kind: str = "safe") -> Any:
    """YAML 1.2, as DVC reads it: `1e-5` is a number, and a repeated key is an error."""
    try:
        return YAML(typ=kind).load(text)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or error).partition("\n")[0]
        if isinstance(error, DuplicateKeyError):
            problem = f"{problem.partition(' with value')[0]}. A key may be given only once"
        line = f", line {mark.line + 1}" if mark else ""
        raise SettingsError(f"{where}{line}: {problem}.") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise SettingsError(f"{where} is not valid YAML: {error}.") from error


def check_settings(given: Any, where: str) -> Settings:
    try:
        return Settings.model_validate(given)
    except ValidationError as error:
        problems = dict.fromkeys(map(_explain, error.errors()))
        raise SettingsError("\n".join(f"{where}: {problem}" for problem in problems)) from error


def _explain(problem: ErrorDetails) -> str:
    # Pydantic adds the name of a union's member, which is no key, to the location.
    key = ".".join(part for part in map(str, problem["loc"]) if part.isidentifier())
    text = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if problem["type"] == "missing":
        return f"{key} is required."
    if problem["type"] == "model_type":
        text = "should be a section of keys and values"
    if problem["type"] != "value_error":
        return f"{key or 'the file'} {text[0].lower()}{text[1:]}, but is {problem['input']!r}."
    return f"{key}: {text}" if key else text
