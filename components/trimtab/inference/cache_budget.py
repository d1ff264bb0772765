"""Gives a local sampler its cache's size, and halves that when the GPU runs out of memory."""

from abc import abstractmethod
from collections.abc import Sequence

import torch

from trimtab.errors import SettingsError
from trimtab.inference.base import Sampler, SamplingRequest, SamplingResult
from trimtab.models.policy import Policy

_MIN_CACHE_TOKENS = 512


class BudgetedSampler(Sampler):
    """The base of the samplers that run the policy in this process."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._budget: int | None = None
        self._budget_that_fits: int | None = None

    def update_weights(self, version: int) -> None:
        self.version = version
        self.sleep()

    def sleep(self) -> None:
        self._empty_cache()
        self._budget = self._budget_that_fits  # Free memory is measured while the cache is empty.

    def sample(
        self, requests: Sequence[SamplingRequest], temperature: float, max_tokens: int
    ) -> list[SamplingResult]:
        device = self._policy.model.device
        while True:
            self._budget = budget = self._budget or self._policy.cache_tokens()
            try:
                # A new thread starts on the first GPU, whichever its process uses.
                with torch.cuda.device(device if device.type == "cuda" else -1):
                    return self._sample(requests, float(temperature), max_tokens, budget)
            except torch.OutOfMemoryError:
                smaller = min(budget, sum(len(each.prompt) + max_tokens for each in requests)) // 2
            except BaseException:
                self.sleep()  # The cache may list nodes that were not computed.
                raise
            self._empty_cache()
            if smaller < _MIN_CACHE_TOKENS:
                raise SettingsError(
                    "The GPU ran out of memory while sampling a single reply. "
                    "Lower rollout.max_prompt_tokens or rollout.max_reply_tokens."
                )
            self._budget = self._budget_that_fits = smaller
            self._policy.logprob_model.callback.on_message(
                "The GPU ran out of memory. Sampling starts again, and its cache now holds "
                f"{smaller:,} tokens (compute.cache_tokens)."
            )

    @abstractmethod
    def _empty_cache(self) -> None:
        """Frees all that is cached."""

    @abstractmethod
    def _sample(
        self, requests: Sequence[SamplingRequest], temperature: float, max_tokens: int, budget: int
    ) -> list[SamplingResult]:
        """Does what `sample` does, and caches about `budget` tokens at most."""
