"""Samples from a copy of the policy, for when the trainer's own weights are sharded or moving."""

import threading
from collections.abc import Sequence

from trimtab.policy.model import Policy
from trimtab.policy.weights import whole_tensors
from trimtab.rollout.local import local_sampler
from trimtab.rollout.sampler import Request, Sample, Sampler


class CopySampler(Sampler):
    def __init__(self, trained: Policy, copy: Policy) -> None:
        self._trained, self._copy, self._sampler = trained, copy, local_sampler(copy)
        self._lock, self._revision = threading.Lock(), -1

    def sync(self, version: int) -> None:
        with self._lock:
            if self._revision != self._trained.scorer.revision:
                held = self._copy.model.state_dict()
                for name, tensor in whole_tensors(self._trained.model):
                    held[name].copy_(tensor)
            self._sampler.sync(version)
            self.version, self._revision = version, self._trained.scorer.revision

    def rest(self) -> None:
        with self._lock:
            self._sampler.rest()

    def sample(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Sample]:
        with self._lock:
            return self._sampler.sample(requests, temperature, max_tokens)
