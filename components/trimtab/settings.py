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
from trimtab.env_settings import (
    AGENT_DEFAULTS,
    PART_SECTIONS,
    MixSettings,
    WithEnv,
    explain_inheritance,
    inherit_sections,
    is_agent,
)
from trimtab.envs.agent import AgentSettings
from trimtab.envs.contract import Environment, EnvSettings
from trimtab.envs.registry import find_environment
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
from trimtab.utils.files import read_text
from trimtab.utils.settings import Endpoint, Section, suggest
from trimtab.utils.yaml_aliases import load_yaml

AnySection = TypeVar("AnySection", bound=Section)
_MAX_QUOTED = 200


class Settings(WithEnv):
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
    def is_mixture(self) -> bool:
        return isinstance(self.env, MixSettings)

    @property
    def parts(self) -> dict[str, Self]:
        """Returns, for each part of a mixture, the settings that would train it alone.

        With one environment, these settings are the only part, and its name is "".
        """
        if not isinstance(self.env, MixSettings):
            return {"": self}
        for_agent = AGENT_DEFAULTS["workers"] | self.workers.model_dump(exclude_unset=True)
        return {
            name: self.model_copy(
                update={section: getattr(part, section) for section in PART_SECTIONS}
                | ({"workers": WorkerSettings(**for_agent)} if is_agent(dict(part)) else {})
            )
            for name, part in self.env.parts.items()
        }

    @property
    def weights(self) -> dict[str, float]:
        """Returns the weight of each part of a mixture. With one environment it is empty."""
        parts = self.env.parts if isinstance(self.env, MixSettings) else {}
        return {name: part.weight for name, part in parts.items()}

    @property
    def policy_prompt(self) -> PromptSettings:
        """The prompt settings to load a model with. Its sampler must stop at any part's calls."""
        prompts = (part.prompt for part in self.parts.values())
        return max(prompts, key=lambda prompt: prompt.format == "tools")

    @property
    def max_total_tokens(self) -> int:
        """The most tokens that a prompt and its reply can have, in any part."""
        return max(part.rollout.max_total_tokens for part in self.parts.values())

    @property
    def has_sft(self) -> bool:
        """Whether any part collects demonstrations."""
        return any(part.cloning.source != "none" for part in self.parts.values())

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
        if name in METRICS:
            return
        if (rewards := self._reward_names) is not None and name not in rewards:
            hint = suggest(name, [*dict.fromkeys([*METRICS, *rewards])])
            raise ValueError(f"{where}: no metric or reward '{name}'. {hint}")
        for part in self.parts.values():
            if name in part.rewards and part.rewards[name].weight < 0:
                raise ValueError(
                    f"{where}: '{name}' has a negative weight, so higher is not better."
                )

    @property
    def _reward_names(self) -> list[str] | None:
        """Is None if there is an agent, whose check names its rewards as it runs."""
        names: list[str] = []
        for part in self.parts.values():
            if isinstance(part.env, AgentSettings):
                return None
            names += [*find_environment(part.env.name).reward_names, *part.rewards]
        return [*dict.fromkeys(names)]

    @model_validator(mode="before")
    @classmethod
    def _fill_in_what_depends_on_the_environment(cls, given: Any) -> Any:
        match given:
            case {"env": {"name": "mix", "parts": dict(parts)} as env}:
                parts = {name: inherit_sections(part, given) for name, part in parts.items()}
                given = given | {"env": {**env, "parts": parts}}
                return _with_agent_baseline(given) if any(map(is_agent, parts.values())) else given
        return _with_agent_defaults(given) if is_agent(given) else given

    @model_validator(mode="after")
    def _sections_fit_the_environment(self) -> Self:
        if self.is_mixture and self.collect.logs:
            raise ValueError("collect.logs: logs belong to one part. Set env.parts.NAME.collect.")
        for name, part in self.parts.items():
            try:
                for key in ("temperature", "max_error_share"):
                    if getattr(part.rollout, key) != getattr(self.rollout, key):
                        raise ValueError(f"all parts share rollout.{key}. Set it at the top level.")
                part._every_reward_has_one_source()
                part._every_endpoint_has_an_address()
                part._collection_fits_the_format()
                part._an_agent_gets_what_is_asked()
            except ValueError as error:
                raise ValueError(f"env.parts.{name}: {error}" if name else str(error)) from error
        return self

    @model_validator(mode="after")
    def _the_gate_knows_its_rewards(self) -> Self:
        for name in self.promotion.min_rewards:
            if (known := self._reward_names) is not None and name not in known:
                raise ValueError(
                    f"promotion.min_rewards: no reward '{name}'. {suggest(name, known)}"
                )
        self.check_metric(self.promotion.metric, "promotion.metric")
        return self

    def _every_reward_has_one_source(self) -> None:
        if isinstance(self.env, AgentSettings):
            return  # Its check names the rewards as it runs.
        from_env = find_environment(self.env.name).reward_names
        for name, reward in self.rewards.items():
            if name in from_env and (reward.function or reward.judge):
                raise ValueError(f"rewards.{name}: the environment has a reward of that name.")
            if name not in from_env and not (reward.function or reward.judge):
                raise ValueError(
                    f"rewards.{name} has no function or judge, and is not among the environment's "
                    f"reward_names. {suggest(name, [*from_env])}"
                )

    def _every_endpoint_has_an_address(self) -> None:
        names = [reward.judge.endpoint for reward in self.rewards.values() if reward.judge]
        names += self.env.forward.values() if isinstance(self.env, AgentSettings) else []
        for name in names + ([self.collect.teacher.endpoint] if self.collect.teacher else []):
            if name not in self.endpoints:
                raise ValueError(f"'{name}' has no address. Set endpoints.{name}.url.")

    def _collection_fits_the_format(self) -> None:
        if self.prompt.format != "tags" and self.collect.replies == "react":
            raise ValueError("collect.replies: react writes tags, which this format does not use.")

    def _an_agent_gets_what_is_asked(self) -> None:
        if not isinstance(self.env, AgentSettings):
            return
        refused = {
            "prompt.system: an agent sends its own system message": self.prompt.system,
            "workers.enabled: an agent always runs in worker processes": not self.workers.enabled,
            "collect.constrained: an agent lists no actions": self.collect.constrained,
            "collect.source: an agent has no expert": self.collect.source == "expert",
        }
        for problem, is_given in refused.items():
            if is_given:
                raise ValueError(f"{problem}.")

    @model_validator(mode="after")
    def _an_expert_can_be_asked(self) -> Self:
        for name, part in self.parts.items() if self.rl.replay.expert else ():
            if find_environment(part.env.name).expert_action is Environment.expert_action:
                where = f" Every part needs one, and this is the part '{name}'." if name else ""
                raise ValueError(
                    f"rl.replay.expert: {part.env.name} has no `expert_action`.{where}"
                )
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
    sections = {name: given.get(name) or {} for name in AGENT_DEFAULTS}
    return _with_agent_baseline(given) | {
        name: AGENT_DEFAULTS[name] | each
        for name, each in sections.items()
        if isinstance(each, dict)
    }


def _with_agent_baseline(given: dict[str, Any]) -> dict[str, Any]:
    if isinstance(rl := given.get("rl") or {}, dict):
        with suppress(ValueError, TypeError):  # The section's own validation will say so.
            advantage = apply_preset(str(rl.get("algorithm", "sampo")), rl)["advantage"]
            # An episode must not weigh more in its baseline for making more calls.
            if dict(advantage).get("name", "grpo") in BY_EPISODE:
                own = {"stats_over": "episode"} | (rl.get("advantage") or {})
                given = given | {"rl": rl | {"advantage": own}}
    return given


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
        problems = dict.fromkeys(map(_explain, _join_alternatives(error.errors())))
        lines = (f"{where}: {explain_inheritance(problem, given)}" for problem in problems)
        raise SettingsError("\n".join(lines)) from error


def _join_alternatives(problems: list[ErrorDetails]) -> list[ErrorDetails]:
    """Makes one problem of the two that a setting such as "a number or `auto`" has."""
    joined: list[ErrorDetails] = []
    for problem in problems:
        text = problem["msg"].partition(", unable to parse")[0]
        *key, member = problem["loc"] or ("",)
        if str(member).startswith("literal[") and joined and [*joined[-1]["loc"][:-1]] == key:
            joined[-1]["msg"] += f" or {text.removeprefix('Input should be ')}"
        else:
            joined.append(problem | {"msg": text})
    return joined


def _explain(problem: ErrorDetails) -> str:
    # Pydantic adds the name of a union's member, which is no key, to the location.
    location = list(map(str, problem["loc"]))
    named = 3 if location[:2] == ["env", "parts"] else 0
    key = ".".join([*location[:named], *filter(str.isidentifier, location[named:])])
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
