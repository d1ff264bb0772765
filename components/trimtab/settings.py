"""`params.yaml`, composed of the sections that each part declares beside its own code."""

import io
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import (
    Field,
    NonNegativeInt,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.constructor import DuplicateKeyError
from ruamel.yaml.error import YAMLError

from trimtab.algorithms.presets import apply_preset
from trimtab.algorithms.settings import BY_EPISODE
from trimtab.chat.settings import PromptSettings
from trimtab.datasets.settings import (
    ContinualSettings,
    DemoThresholds,
    RolloutThresholds,
    TaskSettings,
)
from trimtab.envs.agent import AgentSettings
from trimtab.envs.contract import EnvSettings
from trimtab.envs.registry import find_environment, read_env_settings
from trimtab.errors import SettingsError
from trimtab.evaluation.settings import METRICS, EvaluationSettings, PromotionSettings
from trimtab.inference.settings import SamplerSettings
from trimtab.models.settings import ComputeSettings, ModelSettings
from trimtab.rollout.settings import (
    CollectSettings,
    RewardSettings,
    RolloutSettings,
    WorkerSettings,
)
from trimtab.tracking.settings import (
    RegistrySettings,
    RetentionSettings,
    TrackingSettings,
    is_movable_version,
)
from trimtab.training.settings import CheckpointSettings, LaunchSettings, RLSettings, SFTSettings
from trimtab.utils.callables import to_reference
from trimtab.utils.files import read_text
from trimtab.utils.settings import Endpoint, Section, suggest
from trimtab.utils.yaml_aliases import load_yaml

AnySection = TypeVar("AnySection", bound=Section)
_MAX_QUOTED = 200


class Settings(Section):
    """All settings of a run. Its fields are the sections of `params.yaml`."""

    seed: NonNegativeInt = 0
    """The seed of every random draw. The task lists do not depend on it."""
    model: ModelSettings
    env: SerializeAsAny[EnvSettings]
    prompt: PromptSettings = Field(default=PromptSettings(), validate_default=True)
    rollout: RolloutSettings = RolloutSettings()
    rewards: dict[str, RewardSettings] = Field(default={})
    tasks: TaskSettings = TaskSettings()
    collect: CollectSettings = CollectSettings()
    validate_demos: DemoThresholds = DemoThresholds()
    sft: SFTSettings = SFTSettings()
    validate_rollouts: RolloutThresholds = RolloutThresholds()
    rl: RLSettings = RLSettings()
    evaluate: EvaluationSettings = EvaluationSettings()
    continual: ContinualSettings = ContinualSettings()
    registry: RegistrySettings = RegistrySettings()
    promotion: PromotionSettings = PromotionSettings()
    retention: RetentionSettings = RetentionSettings()
    tracking: TrackingSettings = TrackingSettings()
    compute: ComputeSettings = ComputeSettings()
    sampler: SamplerSettings = SamplerSettings()
    launch: LaunchSettings = LaunchSettings()
    workers: WorkerSettings = WorkerSettings()
    endpoints: dict[str, Endpoint] = Field(default={})
    checkpoints: CheckpointSettings = CheckpointSettings()

    @property
    def is_continual(self) -> bool:
        """Whether the run teaches `model.warm_start` the tasks and logs that are new to it."""
        return self.continual.enabled and bool(self.model.warm_start)

    @property
    def cloning(self) -> CollectSettings:
        """Returns the `collect` section, turned off if `model.warm_start` skips SFT."""
        if self.is_continual and self.collect.logs:
            return self.collect
        return CollectSettings(source="none") if self.model.warm_start else self.collect

    def with_local_sampler(self) -> Self:
        """Returns these settings with the default sampler, which needs no vLLM server."""
        return self.model_copy(update={"sampler": SamplerSettings()})

    @property
    def compute_for_engines(self) -> ComputeSettings:
        """Returns `compute`, with `precision: auto` as fp32 if a stage has `engine: torch`."""
        if self.compute.precision == "auto" and "torch" in (self.sft.engine, self.rl.engine):
            return self.compute.model_copy(update={"precision": "fp32"})
        return self.compute

    def sampler_needs_copy(self, processes: int) -> bool:
        """Says whether RL's local sampler needs its own weights, as the trainer's are in use."""
        is_sharded = self.compute.zero_stage(processes) == 3
        return self.sampler.engine == "local" and (is_sharded or self.rl.max_staleness > 0)

    def check_metric(self, name: str, where: str) -> None:
        """Raises a ValueError that starts with `where`, unless models can be ranked by `name`."""
        rewards = [*find_environment(self.env.name).reward_names, *self.rewards]
        known = [*dict.fromkeys([*METRICS, *rewards])]
        # An agent's check names its rewards as it runs.
        if name not in known and not isinstance(self.env, AgentSettings):
            raise ValueError(f"{where}: no metric or reward '{name}'. {suggest(name, known)}")
        if name not in METRICS and name in self.rewards and self.rewards[name].weight < 0:
            raise ValueError(f"{where}: '{name}' has a negative weight, so higher is not better.")

    @model_validator(mode="before")
    @classmethod
    def _take_an_agents_defaults(cls, given: Any) -> Any:
        match given:
            case {"env": {"name": "agent"} | AgentSettings()}:
                return _with_agent_defaults(given)
        return given

    @field_validator("env", mode="before")
    @classmethod
    def _use_the_environments_own_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        if not given.get("name"):
            return {}  # Validating this reports the missing name.
        return read_env_settings(given | {"name": to_reference(given["name"])})

    @field_validator("prompt", mode="before")
    @classmethod
    def _take_the_environments_format(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(given, PromptSettings):
            given = given.model_dump(exclude_unset=True)
        if "env" not in info.data or not isinstance(given := given or {}, dict):
            return given
        name = info.data["env"].name
        needed = find_environment(name).reply_format
        if given.get("format", needed) != needed:
            raise ValueError(f"{name} needs the {needed} format. Leave 'format' out")
        return given | {"format": needed}

    @field_validator("rewards", "endpoints", mode="before")
    @classmethod
    def _allow_an_empty_section(cls, given: Any) -> Any:
        return {} if given is None else given

    @model_validator(mode="after")
    def _every_reward_has_one_source(self) -> Self:
        if isinstance(self.env, AgentSettings):
            return self  # Its check names the rewards as it runs.
        from_env = find_environment(self.env.name).reward_names
        for name, reward in self.rewards.items():
            if name in from_env and (reward.function or reward.judge):
                raise ValueError(f"rewards.{name}: the environment has a reward of that name.")
            if name not in from_env and not (reward.function or reward.judge):
                raise ValueError(
                    f"rewards.{name} has no function or judge, and is not among the environment's "
                    f"reward_names. {suggest(name, [*from_env])}"
                )
        known = [*dict.fromkeys([*from_env, *self.rewards])]
        for name in self.promotion.min_rewards:
            if name not in known:
                raise ValueError(
                    f"promotion.min_rewards: no reward '{name}'. {suggest(name, known)}"
                )
        return self

    @model_validator(mode="after")
    def _the_gate_has_a_metric(self) -> Self:
        self.check_metric(self.promotion.metric, "promotion.metric")
        return self

    @model_validator(mode="after")
    def _every_endpoint_has_an_address(self) -> Self:
        names = [reward.judge.endpoint for reward in self.rewards.values() if reward.judge]
        names += self.env.forward.values() if isinstance(self.env, AgentSettings) else []
        for name in names + ([self.collect.teacher.endpoint] if self.collect.teacher else []):
            if name not in self.endpoints:
                raise ValueError(f"'{name}' has no address. Set endpoints.{name}.url.")
        return self

    @model_validator(mode="after")
    def _collection_fits_the_format(self) -> Self:
        if self.prompt.format != "tags" and self.collect.replies == "react":
            raise ValueError("collect.replies: react writes tags, which this format does not use.")
        return self

    @model_validator(mode="after")
    def _an_agent_gets_what_is_asked(self) -> Self:
        if not isinstance(self.env, AgentSettings):
            return self
        refused = {
            "prompt.system: an agent sends its own system message": self.prompt.system,
            "workers.enabled: an agent always runs in worker processes": not self.workers.enabled,
            "collect.constrained: an agent lists no actions": self.collect.constrained,
            "collect.source: an agent has no expert": self.collect.source == "expert",
        }
        for problem, is_given in refused.items():
            if is_given:
                raise ValueError(f"{problem}.")
        return self

    @model_validator(mode="after")
    def _engines_can_do_what_is_asked(self) -> Self:
        for name, stage in (("sft", self.sft), ("rl", self.rl)):
            is_plain = not (self.compute.zero_stage(stage.processes) or getattr(self.launch, name))
            if stage.engine == "torch" and not is_plain:
                raise ValueError(
                    f"{name}.engine: torch is one process in fp32, without ZeRO. Use deepspeed."
                )
        if self.rl.max_staleness and self.sampler.shares_gpu(self.rl.processes):
            raise ValueError(
                "rl.max_staleness needs servers that stay awake during updates. Give them other "
                "sampler.gpus than the trainer's, or set sampler.sleep: false."
            )
        return self

    @model_validator(mode="after")
    def _pin_the_starting_model(self) -> Self:
        for key, name in self.model.sources.items():
            if is_movable_version(name):
                raise ValueError(
                    f"model.{key} '{name}' can move, so a run from it could not be "
                    "reproduced. Name a version: models:/NAME/3."
                )
        return self


def _with_agent_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """Fills in the defaults that differ for `env.name: agent`."""
    defaults: dict[str, dict[str, Any]] = {
        "rollout": {"max_turns": 30, "max_prompt_tokens": 4096},
        "workers": {"episodes": 64},  # Each holds a copy of the agent.
    }
    if isinstance(rl := given.get("rl") or {}, dict):
        with suppress(ValueError, TypeError):  # The section's own validation will say so.
            advantage = apply_preset(str(rl.get("algorithm", "sampo")), rl)["advantage"]
            # An episode must not weigh more in its baseline for making more calls.
            if dict(advantage).get("name", "grpo") in BY_EPISODE:
                own = {"stats_over": "episode"} | (rl.get("advantage") or {})
                given = given | {"rl": rl | {"advantage": own}}
    sections = {name: given.get(name) or {} for name in defaults}
    return given | {
        name: defaults[name] | each for name, each in sections.items() if isinstance(each, dict)
    }


def load_settings(path: Path) -> Settings:
    """Reads and validates a `params.yaml` file."""
    return check_settings(parse_yaml(read_text(path), path.name), path.name)


def parse_yaml(text: str, where: str, kind: str = "safe") -> Any:
    """Parses YAML 1.2, as DVC does: `1e-5` is a number, and a repeated key is an error."""
    try:
        return load_yaml(text, kind)
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        problem = str(getattr(error, "problem", None) or error).partition("\n")[0]
        if isinstance(error, DuplicateKeyError):
            problem = f"{problem.partition(' with value')[0]}. A key may be given only once"
        line = f", line {mark.line + 1}" if mark else ""
        raise SettingsError(f"{where}{line}: {problem}.{_typing_hint(text)}") from error
    except (ValueError, TypeError, RecursionError) as error:
        raise SettingsError(f"{where} is not valid YAML: {error}.") from error


def _typing_hint(text: str) -> str:
    """Names the first character that breaks YAML and is easy to miss, as pasted text often has."""
    for pattern, hint in (
        (r"^```", "is a Markdown code fence. Delete it"),
        (r"^ *\t *\S", "is indented with a tab. Use spaces"),
        (r"^ *(?:[\w.-]+:|-)?\xa0", "has a no-break space. Type a plain space in its place"),
    ):
        if found := re.search(pattern, text, re.MULTILINE):
            line = text.count("\n", 0, found.start()) + 1
            return f" Line {line} {hint}."
    return ""


def dump_yaml(document: Any) -> str:
    """Writes a document as YAML, with its comments if it was parsed with the kind `rt`."""
    yaml, text = YAML(), io.StringIO()
    yaml.width = 1000
    yaml.dump(document, text)
    return text.getvalue()


def check_settings(given: Any, where: str) -> Settings:
    """Validates a mapping of settings. Error messages start with `where`."""
    return check_section(Settings, given, where)


def check_section(kind: type[AnySection], given: Any, where: str) -> AnySection:
    """Validates one section, and raises a SettingsError that lists every problem."""
    try:
        return kind.model_validate(given)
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
    if problem["type"] in ("tuple_type", "list_type"):
        text = "should be a list in square brackets"
    if key.startswith(("endpoints", "sampler.servers")) and problem["type"] != "value_error":
        return f"{key} {text[0].lower()}{text[1:]}."  # The value may be a secret.
    if problem["type"] != "value_error":
        given = repr(problem["input"])
        given = given if len(given) <= _MAX_QUOTED else f"{given[:_MAX_QUOTED]}…"
        return f"{key or 'the file'} {text[0].lower()}{text[1:]}, but is {given}."
    return f"{key}: {text}" if key else text
