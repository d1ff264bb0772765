"""Samples from vLLM servers, one request for each reply."""

from collections.abc import Sequence
from itertools import count

from trimtab.episodes import StopReason
from trimtab.errors import DivergedError, TrimtabError
from trimtab.hashing import derive_seed
from trimtab.policy.model import Policy
from trimtab.rollout.sampler import Request, Sample, Sampler
from trimtab.rollout.vllm.client import VllmClient
from trimtab.rollout.vllm.fleet import Fleet
from trimtab.rollout.vllm.gate import Gate
from trimtab.rollout.vllm.probe import Probe

_FENCE = "```"


class VllmSampler(Sampler):
    def __init__(self, fleet: Fleet, policy: Policy, longest: int) -> None:
        self.concurrency = fleet.settings.concurrency
        self._fleet, self._policy, self._probe = fleet, policy, Probe(fleet, policy, longest)
        self._gate, self._revision = Gate(), -1
        self._has_diverged, self._is_checked = False, False
        self._servers: dict[int, int] = {}
        self._turn = count(policy.scorer.ranks.rank)

    def sync(self, version: int) -> None:
        scorer = self._policy.scorer
        with self._gate.shut():
            self._is_checked = False
            scorer.ranks.gather(None)  # Now no rank has a request under way.
            if self._revision != scorer.revision:
                # A server would fail on such weights. It is for the guard to deal with them.
                self._has_diverged = self._probe.has_diverged()
                if not self._has_diverged:
                    self._fleet.load(self._policy)
                self._revision, self._servers = scorer.revision, {}
            else:
                self._fleet.wake()
            self.measured = {} if self._has_diverged else {"probe_gap": self._probe.gap()}
            self.version, self._is_checked = version, True

    def rest(self) -> None:
        if not self._has_diverged:
            self._fleet.sleep()

    def sample(
        self, requests: Sequence[Request], temperature: float, max_tokens: int
    ) -> list[Sample]:
        with self._gate.passing():
            if not self._is_checked:
                raise TrimtabError("The sampler's last weight sync failed.")
            if self._has_diverged:
                raise DivergedError("The model's logits are not finite: its weights have diverged.")
            return [self._sample(request, temperature, max_tokens) for request in requests]

    def _client_for(self, group: int) -> VllmClient:
        """A group stays with one server, which has its prefix. Groups take the servers in turn."""
        if group not in self._servers:
            self._servers.setdefault(group, next(self._turn))
        return self._fleet.clients[self._servers[group] % len(self._fleet.clients)]

    def _sample(self, request: Request, temperature: float, max_tokens: int) -> Sample:
        client, stop_ids = self._client_for(request.group), self._policy.codec.stop_ids
        is_complete, ids, logprobs = request.is_complete, list[int](), list[float]()
        # A server cannot tell the fence that closes a code block from others, so it stops at each.
        pauses = [_FENCE] if is_complete else []
        while room := max_tokens - len(ids):
            prompt, seed = request.prompt + tuple(ids), derive_seed(request.seed, len(ids))
            piece = client.complete(prompt, seed, temperature, room, stop_ids, pauses)
            for token, logprob in zip(*piece, strict=True):
                ids.append(token)
                logprobs.append(logprob)
                if token in stop_ids or (is_complete and is_complete(ids)):
                    return Sample(
                        tuple(ids), tuple(logprobs), StopReason.END_OF_REPLY, self.version
                    )
        return Sample(tuple(ids), tuple(logprobs), StopReason.REPLY_LIMIT, self.version)
