"""Reads an arena file, and expands it into the settings of every run."""

import re
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from trimtab.algorithms.presets import PRESETS, apply_preset
from trimtab.build import Builder
from trimtab.datasets.tasks import load_tasks
from trimtab.envs.registry import MIX
from trimtab.episodes import Task
from trimtab.errors import SettingsError
from trimtab.recipes import arena_names, arena_text
from trimtab.settings import Settings, check_section, check_settings, parse_yaml
from trimtab.utils import plugins
from trimtab.utils.files import read_text
from trimtab.utils.settings import Section, suggest

Changes = dict[str, Any]
"""Values by dotted key, as in `rl.learning_rate`."""

Choices = dict[str, Annotated[list[Any], Field(min_length=1)]]

# With a budget of steps, the number of iterations is only an upper limit.
_MANY_ITERATIONS = 1_000_000
_BUDGET_KEYS = {"rl.env_steps": "env_steps", "rl.iterations": "iterations"}


class Budget(Section):
    """How long each run trains, in environment steps or in iterations."""

    env_steps: PositiveInt | None = None
    iterations: PositiveInt | None = None

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        if (self.env_steps is None) == (self.iterations is None):
            raise ValueError("give either 'env_steps' or 'iterations'")
        return self

    @property
    def changes(self) -> Changes:
        iterations = self.iterations or min(self.env_steps or 1, _MANY_ITERATIONS)
        return {"rl.iterations": iterations, "rl.env_steps": self.env_steps}

    def __str__(self) -> str:
        if self.env_steps:
            return f"{self.env_steps:,} environment steps"
        return f"{self.iterations:,} iterations"


class Tuning(Section):
    """The values that each configuration tries on a separate seed before the comparison."""

    seed: NonNegativeInt
    choose: Choices = Field(min_length=1)
    budget: Budget | None = None


class Procedure(Section):
    """How a configuration is run. A variant may have its own value for each of these keys."""

    seeds: list[NonNegativeInt] = Field(default=[0, 1, 2], min_length=1)
    budget: Budget | None = None
    tune: Tuning | None = None

    @field_validator("tune", mode="before")
    @classmethod
    def _read_none(cls, given: Any) -> Any:
        return None if given == "none" else given

    @model_validator(mode="after")
    def _has_distinct_seeds(self) -> Self:
        _refuse_repeats("seeds", self.seeds)
        if self.tune and self.tune.seed in self.seeds:
            raise ValueError("'tune.seed' is among 'seeds', so the results would be biased")
        return self

    @property
    def candidates(self) -> dict[str, Changes]:
        """Returns the combinations of values that tuning chooses from, by name."""
        return _cross(_axes(self.tune.choose)) if self.tune else {}


class Plan(Procedure):
    """The keys of an arena file, which docs/arena.md describes."""

    methods: list[str] = Field(default=[])
    variants: dict[str, Changes | None] = Field(default={})
    vary: Choices = Field(default={})
    set: Changes = Field(default={})
    baseline: str | None = None
    fresh_tasks: PositiveInt = 512
    score_on: Literal["fresh", "test"] = "fresh"
    published: dict[str, float] = Field(default={})

    @model_validator(mode="after")
    def _is_a_fair_comparison(self) -> Self:
        if not (self.methods or self.variants or self.vary):
            raise ValueError("there is nothing to compare. Give 'methods', 'variants' or 'vary'")
        for name, listed in {"methods": self.methods, **self.vary}.items():
            _refuse_repeats(name, listed)
        variants = {key for changes in self.variants.values() for key in dotted(changes or {})}
        axes = [*(["rl.algorithm"] if self.methods else []), *variants, *self.vary]
        if twice := [key for key in axes if axes.count(key) > 1]:
            raise ValueError(f"'{twice[0]}' is varied in two places")
        names = [*self.configs]
        if self.baseline is not None and self.baseline not in names:
            hint = suggest(self.baseline, names)
            raise ValueError(f"the baseline '{self.baseline}' is no configuration. {hint}")
        for name in names:
            tune = self.procedure(name).tune
            if tune and (both := [key for key in tune.choose if key in self.changes(name)]):
                raise ValueError(
                    f"'{both[0]}' is varied in two places: '{name}' sets it, and 'tune' chooses "
                    "it. A variant may have its own 'tune', or `tune: none`"
                )
        return self

    @property
    def configs(self) -> dict[str, Changes]:
        """Returns every combination of a method, a variant and values of `vary`, by name."""
        methods = {name: {"rl.algorithm": name} for name in self.methods}
        variants = {name: changes or {} for name, changes in self.variants.items()}
        return _cross([methods, variants, *_axes(self.vary)])

    def changes(self, config: str) -> Changes:
        """Returns the settings that a configuration changes, apart from its budget."""
        given = {k: v for k, v in self.configs[config].items() if k not in Procedure.model_fields}
        return {key: value for key, value in dotted(given).items() if key not in _BUDGET_KEYS}

    def procedure(self, config: str) -> Procedure:
        """Returns a configuration's own seeds, budget and tuning, or else the plan's."""
        given, where = self.configs[config], f"the arena's '{config}'"
        own = {key: given[key] for key in Procedure.model_fields if key in given}
        if budget := {_BUDGET_KEYS[k]: v for k, v in dotted(given).items() if k in _BUDGET_KEYS}:
            if "budget" in own:
                raise SettingsError(f"{where} has both 'budget' and rl.{next(iter(budget))}.")
            own["budget"] = budget
        return check_section(
            Procedure, self.model_dump(include={*Procedure.model_fields}) | own, where
        )


def _refuse_repeats(name: str, listed: list[Any]) -> None:
    if len({*map(repr, listed)}) < len(listed):
        raise ValueError(f"'{name}' lists a value twice")


def dotted(changes: Changes) -> Changes:
    """Flattens nested keys into dotted ones."""
    flat: Changes = {}
    for key, value in changes.items():
        if value and isinstance(value, dict):
            flat |= dotted({f"{key}.{name}": each for name, each in value.items()})
        else:
            flat[key] = value
    return flat


def _axes(choices: Choices) -> list[dict[str, Changes]]:
    return [{f"{key}={each}": {key: each} for each in values} for key, values in choices.items()]


def _cross(axes: list[dict[str, Changes]]) -> dict[str, Changes]:
    return {
        ", ".join(name for name, _ in picked): {k: v for _, part in picked for k, v in part.items()}
        for picked in product(*(axis.items() for axis in axes if axis))
    }


def read_plan(source: str) -> dict[str, Any]:
    """Returns the unchecked keys of an arena file, or of the shipped arena of that name."""
    if Path(source).is_file():
        text = read_text(Path(source))
    elif source in arena_names():
        text = arena_text(source)
    else:
        raise SettingsError(
            f"There is no file '{source}'. The shipped arenas are {', '.join(arena_names())}."
        )
    if not isinstance(given := parse_yaml(text, source), dict):
        raise SettingsError(f"{source} should hold keys and values, such as `methods: [sampo]`.")
    return {key: value for key, value in given.items() if value is not None}  # An empty section.


_TASKS_COMPARED = 32
_NO_CLONING = ("collect.source", "none")
_RUN_SECTIONS = (
    *("env", "prompt", "rollout", "rewards", "rl", "evaluate"),
    *("compute", "sampler", "launch", "workers"),
)
_FIXED_KEYS = {
    "seed": "list it under 'seeds'",
    **dict.fromkeys(_BUDGET_KEYS, "it belongs to 'budget', or to a variant"),
    "env.name": "all runs use this workspace's tasks",
}


@dataclass(frozen=True)
class RunSpec:
    """The settings of one run."""

    config: str
    """The name of its configuration. Stored files call it the `contestant`."""
    candidate: str
    """The name of its tuned values."""
    params: dict[str, Any]
    is_tuning: bool = False

    @property
    def settings(self) -> Settings:
        return check_settings(self.params, f"the arena's '{self.config}'")

    @property
    def name(self) -> str:
        parts = [self.config, self.candidate if self.is_tuning else ""]
        return ", ".join([*filter(None, parts), f"seed {self.params['seed']}"])


@dataclass(frozen=True)
class RunMatrix:
    """A plan applied to a workspace's settings."""

    plan: Plan
    params: dict[str, Any]
    """The contents of the workspace's `params.yaml`."""

    def budget(self, config: str) -> Budget:
        """Returns a configuration's own budget, or else the plan's, or else the workspace's."""
        if budget := self.plan.procedure(config).budget:
            return budget
        rl = check_settings(self.params, "params.yaml").rl
        return Budget(env_steps=rl.env_steps) if rl.env_steps else Budget(iterations=rl.iterations)

    def tuning_runs(self, config: str) -> list[RunSpec]:
        """Returns one run for each candidate, on the tuning seed."""
        procedure = self.plan.procedure(config)
        if not (tune := procedure.tune):
            return []
        budget = tune.budget or self.budget(config)
        return [
            RunSpec(config, name, self._params(config, name, tune.seed, budget), True)
            for name in procedure.candidates
        ]

    def final_runs(self, config: str, candidate: str) -> list[RunSpec]:
        """Returns one run for each seed, with the chosen candidate's values."""
        return [
            RunSpec(config, candidate, self._params(config, candidate, seed, self.budget(config)))
            for seed in self.plan.procedure(config).seeds
        ]

    def check(self) -> None:
        """Checks the settings of every run, so that none fails on them hours later."""
        base = check_settings(self.params, "params.yaml")
        for spec in self.all_runs():
            settings = spec.settings
            _check_single_process(settings)
            parts = settings.parts.values()
            functions = (reward.function for part in parts for reward in part.rewards.values())
            for reference in filter(None, (*settings.rl.code(), *functions)):
                plugins.load(reference)
            if settings.env != base.env and _first_tasks(settings) != _first_tasks(base):
                raise SettingsError(
                    f"The env settings of '{spec.config}' make other tasks, and all runs "
                    "use this workspace's. Give them a workspace of their own."
                )

    def all_runs(self) -> list[RunSpec]:
        """Returns every run that may be needed, whatever tuning chooses."""
        specs = []
        for config in self.plan.configs:
            specs += self.tuning_runs(config)
            for candidate in self.plan.procedure(config).candidates or [""]:
                specs += self.final_runs(config, candidate)
        return specs

    def _params(self, config: str, candidate: str, seed: int, budget: Budget) -> dict[str, Any]:
        plan, params = self.plan, deepcopy(self.params)
        tuned = plan.procedure(config).candidates.get(candidate, {})
        layers = plan.set, plan.changes(config), tuned
        changes = {key: value for layer in layers for key, value in dotted(layer).items()}
        for key, value in changes.items():
            _check_key(key, value)
        if "rl.algorithm" in changes:  # The workspace's values were chosen for another method.
            # No preset sets `critic`, but it is an error under one that has no critic.
            dropped = {"critic", *(key for preset in PRESETS.values() for key in preset)}
            params["rl"] = {k: v for k, v in (params.get("rl") or {}).items() if k not in dropped}
        for key, value in (changes | budget.changes | {"seed": seed}).items():
            _put(params, key, deepcopy(value))
        if "rl.algorithm" in changes and "rl.diagnostics.kl_reference" not in changes:
            _restore_reference_model(params["rl"])
        return params


def _restore_reference_model(rl: dict[str, Any]) -> None:
    """Undoes the workspace's `kl_reference: false` for a method that has a KL term."""
    with suppress(AttributeError, ValueError):  # The validation reports a malformed section.
        if apply_preset(str(rl["algorithm"]), rl)["kl"].get("coef") != 0:
            (rl.get("diagnostics") or {}).pop("kl_reference", None)


def _check_single_process(settings: Settings) -> None:
    if settings.rl.processes > 1 or settings.launch.rl:
        raise SettingsError(
            "An arena's run is one process. Add `--set rl.processes=1 --set launch.rl=null`, and "
            "use the other GPUs with `--jobs`."
        )
    if settings.sampler.servers:
        raise SettingsError(
            "An arena's runs cannot share vLLM servers. With `--set sampler.servers=[]`, each "
            "starts its own."
        )


def _first_tasks(settings: Settings) -> list[Task]:
    build = Builder(settings, Path())  # Listing tasks writes no state.
    return build.tasks_of_parts(lambda _, env, __: islice(load_tasks(env), _TASKS_COMPARED))


def _check_key(key: str, value: Any) -> None:
    section = key.partition(".")[0]
    if of_part := re.fullmatch(r"env\.parts\.[^.]+\.(?!weight$)(.+)", key):
        _check_key(of_part[1], value)  # A part's sections follow the rules of the top-level ones.
    if key in _FIXED_KEYS:
        raise SettingsError(f"The arena cannot set {key}: {_FIXED_KEYS[key]}.")
    if section in Settings.model_fields and section not in _RUN_SECTIONS:
        if (key, value) == _NO_CLONING:
            return
        raise SettingsError(
            f"The arena cannot set {key}: all runs share one warm start, and only do RL. Change it "
            "in params.yaml. To start a run from the base model, set `collect.source: none`."
        )


def _put(params: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    if (key, value) == _NO_CLONING:
        params["collect"] = {}
        for part in params["env"]["parts"].values() if params["env"]["name"] == MIX else ():
            part["collect"] = {}
    for section in sections:
        if params.get(section) is None:
            params[section] = {}
        params = params[section]
        if not isinstance(params, dict):
            raise SettingsError(f"The arena cannot set {key}: '{section}' has no keys under it.")
    params[name] = value
