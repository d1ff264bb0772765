"""What the episode loop asks of whoever replies in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from trimtab.envs.contract import Environment
from trimtab.episodes import Message, StopReason, Tokens


@dataclass(frozen=True)
class Cue:
    """An episode's request for its next reply."""

    messages: tuple[Message, ...]
    admissible: tuple[str, ...] | None
    seed: int
    environment: Environment


@dataclass(frozen=True)
class Reply:
    text: str
    stop_reason: StopReason = StopReason.END_OF_REPLY
    tokens: Tokens | None = None
    policy_version: int | None = None


class Actor(Protocol):
    def __call__(self, cues: Sequence[Cue]) -> Sequence[Reply | StopReason]:
        """For each cue a reply, or the reason why the episode must end without one."""
