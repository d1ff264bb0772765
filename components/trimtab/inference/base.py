"""What a sampler is asked and what it answers: token ids in, token ids out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from trimtab.chat.grammar import Grammar
from trimtab.episodes import Ids, StopReason


@dataclass(frozen=True)
class SamplingRequest:
    prompt: Ids
    seed: int
    grammar: Grammar | None = None
    is_complete: Callable[[Sequence[int]], bool] | None = None
    """Ends a reply before its end token."""
    group: int = 0
    """Equal for requests that are likely to share a prefix."""


@dataclass(frozen=True)
class SamplingResult:
    ids: Ids
    logprobs: tuple[float, ...]
    stop_reason: StopReason
    version: int = 0


class Sampler(ABC):
    version = 0
    """The version of the policy that it samples from."""
    concurrency: int | None = None
    """How many threads may ask it at once. None, if it wants one batch."""
    is_exact = False
    """Its log-probabilities are the trainer's, to fp32's rounding."""
    metrics: Mapping[str, float] = MappingProxyType({})
    """What the last sync found."""

    @abstractmethod
    def update_weights(self, version: int) -> None:
        """Takes the trainer's current weights, and forgets all that came of earlier ones."""

    @abstractmethod
    def sleep(self) -> None:
        """Gives its memory to the trainer, until the next sync."""

    @abstractmethod
    def sample(
        self, requests: Sequence[SamplingRequest], temperature: float, max_tokens: int
    ) -> list[SamplingResult]:
        """One sample per request, in order. A temperature of 0 takes the likeliest tokens."""
