"""The sampler interface: prompt ids go in, and reply ids with their log-probabilities come out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

from trimtab.chat.grammar import Grammar
from trimtab.episodes import Ids, StopReason


@dataclass(frozen=True)
class SamplingRequest:
    """A request for one reply."""

    prompt: Ids
    seed: int
    grammar: Grammar | None = None
    """Restricts the tokens that may be sampled. Only the local samplers support it."""
    is_complete: Callable[[Sequence[int]], bool] | None = None
    """Gets the reply's ids after each token, and returns True to end it without a stop token."""
    group: int = 0
    """An id that is equal for requests that are likely to share a prefix."""
    max_tokens: int | None = None
    """A limit on this reply, at or below that of its batch."""
    stop_texts: tuple[str, ...] = ()
    """The strings at which `is_complete` may become true. A server pauses there, to be asked."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Further sampling parameters, such as `top_p`. Only vLLM applies them."""


@dataclass(frozen=True)
class SamplingResult:
    """A sampled reply."""

    ids: Ids
    logprobs: tuple[float, ...]
    """The log-probability of each token, at the sampling temperature."""
    stop_reason: StopReason
    version: int = 0
    """The version of the policy that sampled it."""


class Sampler(ABC):
    """Samples replies from a policy whose weights change during training."""

    version = 0
    """The version of the policy that it samples from."""
    concurrency: int | None = None
    """How many threads may call `sample` at once. None means that it works best on one batch."""
    is_exact = False
    """Whether its log-probabilities equal the trainer's, up to fp32 rounding."""
    metrics: Mapping[str, float] = MappingProxyType({})
    """The metrics of the last weight update."""

    @abstractmethod
    def update_weights(self, version: int) -> None:
        """Loads the trainer's current weights, and clears everything cached from earlier ones."""

    @abstractmethod
    def sleep(self) -> None:
        """Frees its memory for the trainer, until the next weight update."""

    @abstractmethod
    def sample(
        self, requests: Sequence[SamplingRequest], temperature: float, max_tokens: int
    ) -> list[SamplingResult]:
        """Returns one result for each request, in order.

        Args:
            requests: The prompts and their seeds.
            temperature: Divides the logits. At 0, the likeliest token is always chosen.
            max_tokens: The most tokens that a reply may have.
        """
