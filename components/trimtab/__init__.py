"""Trains multi-turn LLM agents with reinforcement learning. `__all__` is the public API."""

from typing import TYPE_CHECKING, Any

from trimtab.envs.contract import Environment, EnvSettings, Observation, Step
from trimtab.episodes import Episode, StopReason, Task, ToolCall, Turn
from trimtab.errors import TrimtabError
from trimtab.utils import telemetry

if TYPE_CHECKING:
    from trimtab.agent import Agent

__all__ = [
    "Agent",
    "EnvSettings",
    "Environment",
    "Episode",
    "Observation",
    "Step",
    "StopReason",
    "Task",
    "ToolCall",
    "TrimtabError",
    "Turn",
]

telemetry.switch_off()


def __getattr__(name: str) -> Any:
    if name != "Agent":
        raise AttributeError(f"module 'trimtab' has no attribute '{name}'")
    from trimtab.agent import Agent  # PyTorch takes seconds to import.

    return Agent
