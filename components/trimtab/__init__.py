"""Trains multi-turn LLM agents with reinforcement learning. `__all__` is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trimtab.callbacks import Callback
from trimtab.envs.contract import Environment, EnvSettings, Observation, Step
from trimtab.episodes import Episode, Group, StopReason, Task, ToolCall, Turn
from trimtab.errors import TrimtabError
from trimtab.utils import telemetry

if TYPE_CHECKING:
    from trimtab.agent import Agent
    from trimtab.algorithms.losses import LossInputs
    from trimtab.algorithms.settings import AdvantageSettings, LossSettings
    from trimtab.api import TrainResult, evaluate, train
    from trimtab.settings import Settings

__all__ = [
    "AdvantageSettings",
    "Agent",
    "Callback",
    "EnvSettings",
    "Environment",
    "Episode",
    "Group",
    "LossInputs",
    "LossSettings",
    "Observation",
    "Settings",
    "Step",
    "StopReason",
    "Task",
    "ToolCall",
    "TrainResult",
    "TrimtabError",
    "Turn",
    "evaluate",
    "train",
]

# These are imported on first use, since every environment worker imports this package.
_LAZY_MODULES = {
    "AdvantageSettings": "algorithms.settings",
    "Agent": "agent",
    "LossInputs": "algorithms.losses",
    "LossSettings": "algorithms.settings",
    "Settings": "settings",
    "TrainResult": "api",
    "evaluate": "api",
    "train": "api",
}

telemetry.switch_off()


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'trimtab' has no attribute '{name}'")
    return getattr(import_module(f"trimtab.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
