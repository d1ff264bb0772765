"""Turns a plan into runs, each with complete settings, before any of them starts."""

from copy import deepcopy
from dataclasses import dataclass
from itertools import islice
from typing import Any

from trimtab import user_code
from trimtab.arena.plan import Budget, Plan, dotted
from trimtab.datasets.task_sources import tasks_of
from trimtab.envs.contract import inspecting
from trimtab.envs.registry import EnvFactory
from trimtab.episodes import Task
from trimtab.errors import SettingsError
from trimtab.settings import Settings, check_settings

_TASKS_COMPARED = 32
_NO_CLONING = ("collect.source", "none")
_READ_BY_RUNS = (
    *("env", "prompt", "rollout", "rewards", "rl", "evaluate"),
    *("compute", "sampler", "launch", "workers"),
)
_OF_A_PRESET = ("unit", "loss", "advantage", "filter", "kl", "critic")
_SHARED = {
    "seed": "list it under 'seeds'",
    "rl.iterations": "it belongs to 'budget'",
    "rl.env_steps": "it belongs to 'budget'",
    "env.name": "all runs play this workspace's tasks",
}


@dataclass(frozen=True)
class Entry:
    """One run."""

    contestant: str
    candidate: str
    """The name of its tuned values."""
    params: dict[str, Any]
    is_tuning: bool = False

    @property
    def settings(self) -> Settings:
        return check_settings(self.params, f"the arena's '{self.contestant}'")

    @property
    def name(self) -> str:
        parts = [self.contestant, self.candidate if self.is_tuning else ""]
        return ", ".join([*filter(None, parts), f"seed {self.params['seed']}"])


@dataclass(frozen=True)
class Roster:
    plan: Plan
    params: dict[str, Any]
    """The workspace's own."""

    @property
    def budget(self) -> Budget:
        if self.plan.budget:
            return self.plan.budget
        own = check_settings(self.params, "params.yaml").rl
        return (
            Budget(env_steps=own.env_steps) if own.env_steps else Budget(iterations=own.iterations)
        )

    def tuning(self, contestant: str) -> list[Entry]:
        if not (tune := self.plan.tune):
            return []
        budget = tune.budget or self.budget
        return [
            Entry(contestant, name, self._params(contestant, name, tune.seed, budget), True)
            for name in self.plan.candidates
        ]

    def final(self, contestant: str, candidate: str) -> list[Entry]:
        return [
            Entry(contestant, candidate, self._params(contestant, candidate, seed, self.budget))
            for seed in self.plan.seeds
        ]

    def check(self) -> None:
        """Now, and not when a run's turn comes hours later."""
        own = check_settings(self.params, "params.yaml")
        for entry in self.every_entry():
            settings = entry.settings
            _check_that_it_runs_alone(settings)
            functions = (reward.function for reward in settings.rewards.values())
            for reference in filter(None, (*settings.rl.code(), *functions)):
                user_code.load(reference)
            if settings.env != own.env and _first_tasks(settings) != _first_tasks(own):
                raise SettingsError(
                    f"The env settings of '{entry.contestant}' make other tasks, and all runs "
                    "play this workspace's. Give them a workspace of their own."
                )

    def every_entry(self) -> list[Entry]:
        """All that may come to run, whatever tuning chooses."""
        entries = []
        for contestant in self.plan.contestants:
            entries += self.tuning(contestant)
            for candidate in self.plan.candidates or [""]:
                entries += self.final(contestant, candidate)
        return entries

    def _params(self, contestant: str, candidate: str, seed: int, budget: Budget) -> dict[str, Any]:
        plan, params = self.plan, deepcopy(self.params)
        layers = plan.set, plan.contestants[contestant], plan.candidates.get(candidate, {})
        changes = {key: value for layer in layers for key, value in dotted(layer).items()}
        for key, value in changes.items():
            _check_key(key, value)
        if "rl.algorithm" in changes:  # The workspace's dials were for its own method.
            params["rl"] = {
                k: v for k, v in (params.get("rl") or {}).items() if k not in _OF_A_PRESET
            }
        for key, value in (changes | budget.changes | {"seed": seed}).items():
            _put(params, key, deepcopy(value))
        return params


def _check_that_it_runs_alone(settings: Settings) -> None:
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
    with inspecting(EnvFactory(settings.env.model_dump(mode="json"), settings.endpoints)) as env:
        return list(islice(tasks_of(env), _TASKS_COMPARED))


def _check_key(key: str, value: Any) -> None:
    section = key.partition(".")[0]
    if key in _SHARED:
        raise SettingsError(f"The arena cannot set {key}: {_SHARED[key]}.")
    if section in Settings.model_fields and section not in _READ_BY_RUNS:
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
    for section in sections:
        if params.get(section) is None:
            params[section] = {}
        params = params[section]
        if not isinstance(params, dict):
            raise SettingsError(f"The arena cannot set {key}: '{section}' has no keys under it.")
    params[name] = value
