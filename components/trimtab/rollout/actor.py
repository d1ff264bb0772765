"""What the episode loop asks of whoever replies in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from trimtab.episodes import Message, StopReason, Tokens, ToolCall
from trimtab.errors import EpisodeError


@dataclass(frozen=True)
class Cue:
    """An episode's request for its next reply."""

    messages: tuple[Message, ...]
    tools: tuple[dict[str, Any], ...]
    admissible: tuple[str, ...] | None
    seed: int
    advice: str | ToolCall | None = None
    """The expert's action, for an actor whose `follows_expert` is true."""
    group: int = 0
    """Equal for the episodes of one group."""


@dataclass(frozen=True)
class Reply:
    text: str
    stop_reason: StopReason = StopReason.END_OF_REPLY
    tokens: Tokens | None = None
    policy_version: int | None = None


Response = Reply | StopReason | EpisodeError
"""A reply, or the reason why the episode must end without one."""


class Actor(Protocol):
    def __call__(self, cues: Sequence[Cue]) -> Sequence[Response]: ...
