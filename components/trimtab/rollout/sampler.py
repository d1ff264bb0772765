"""What a sampler is asked and what it answers: token ids in, token ids out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from trimtab.episodes import Ids, StopReason
from trimtab.policy.grammar import Grammar


@dataclass(frozen=True)
class Request:
    prompt: Ids
    seed: int
    grammar: Grammar | None = None
    is_complete: Callable[[Sequence[int]], bool] | None = None
    """Ends a reply before its end token."""


@dataclass(frozen=True)
class Sample:
    ids: Ids
    logprobs: tuple[float, ...]
    stop_reason: StopReason


class Sampler(Protocol):
    version: int
    """The version of the policy that it samples from."""

    def sync(self, version: int) -> None:
        """Takes the trainer's current weights, and forgets all that came of earlier ones."""

    def sample(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Sample]:
        """One sample per request, in order. A temperature of 0 takes the likeliest tokens."""
