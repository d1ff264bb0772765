"""Chooses the sampler that runs in the trainer's own process."""

import threading
from collections.abc import Sequence

from trimtab.inference.base import Sampler, SamplingRequest, SamplingResult
from trimtab.inference.hf import HFSampler
from trimtab.inference.paged.sampler import PagedSampler
from trimtab.inference.prefix_cache import PrefixCacheSampler
from trimtab.models.policy import Policy
from trimtab.models.weights import full_tensors


def local_sampler(policy: Policy) -> Sampler:
    """Builds the fastest sampler that works for this model on its device."""
    sampler = _checked_paged_sampler(policy) or (
        PrefixCacheSampler(policy) if policy.logprob_model.use_tree else HFSampler(policy)
    )
    sampler.is_exact = policy.compute.precision == "fp32"
    return sampler


def _checked_paged_sampler(policy: Policy) -> Sampler | None:
    if not policy.wants_gpu_kernels:
        return None
    if reason := (sampler := PagedSampler(policy)).check():
        policy.logprob_model.callback.on_message(
            f"Sampling does not use the paged KV cache, and is slower, because {reason}."
        )
    return None if reason else sampler


class CopySampler(Sampler):
    """Samples from a second copy of the policy, which gets the trained weights at each update.

    ZeRO-3 needs this because it shards the trained weights. Asynchronous rollouts need it because
    those weights change while episodes run.
    """

    def __init__(self, trained: Policy, copy: Policy) -> None:
        self._trained, self._copy, self._sampler = trained, copy, local_sampler(copy)
        self._lock, self._revision = threading.Lock(), -1

    def update_weights(self, version: int) -> None:
        with self._lock:
            if self._revision != self._trained.logprob_model.revision:
                state_dict = self._copy.model.state_dict()
                for name, tensor in full_tensors(self._trained.model):
                    state_dict[name].copy_(tensor)
            self._sampler.update_weights(version)
            self.version, self._revision = version, self._trained.logprob_model.revision

    def sleep(self) -> None:
        with self._lock:
            self._sampler.sleep()

    def sample(
        self, requests: Sequence[SamplingRequest], temperature: float, max_tokens: int
    ) -> list[SamplingResult]:
        with self._lock:
            return self._sampler.sample(requests, temperature, max_tokens)
