"""Keeps requests and weight syncs apart, so that each reply has exactly one version."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from trimtab.episodes import Ids, Row, StopReason
from trimtab.errors import DivergedError, TrimtabError
from trimtab.inference.base import Sampler, SamplingRequest, SamplingResult
from trimtab.inference.vllm.client import VllmClient
from trimtab.inference.vllm.pool import ServerPool
from trimtab.models.logprobs import rounding_error
from trimtab.models.policy import Policy
from trimtab.utils.hashing import derive_seed


class WeightUpdateLock:
    def __init__(self) -> None:
        self._change = threading.Condition()
        self._inside, self._is_shut = 0, False

    @contextmanager
    def sampling(self) -> Iterator[None]:
        with self._change:
            self._change.wait_for(lambda: not self._is_shut)
            self._inside += 1
        try:
            yield
        finally:
            with self._change:
                self._inside -= 1
                self._change.notify_all()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Begins once all who were inside have left."""
        try:
            with self._change:
                self._is_shut = True
                self._change.wait_for(lambda: not self._inside)
            yield
        finally:
            with self._change:
                self._is_shut = False
                self._change.notify_all()


# Always the same, and longer than a block of the prefix cache, so that a stale cache would show.
_QUESTION = "Tell me what you see around you, and what you are going to do next. " * 12
_PROMPT_TOKENS = 160
_REPLY_TOKENS = 16
_SEEDS = range(4)
_TEMPERATURE = 1.3  # Not 1, at which a server that leaves it out of its log-probs would pass.


class Probe:
    def __init__(self, pool: ServerPool, policy: Policy, longest: int) -> None:
        self._pool, self._policy = pool, policy
        self._reply_tokens = min(_REPLY_TOKENS, longest // 2)
        question = policy.chat_tokenizer.encode_prompt([{"role": "user", "content": _QUESTION}])
        self._prompt: Ids = question[-min(_PROMPT_TOKENS, longest - self._reply_tokens) :]

    def has_diverged(self) -> bool:
        row = Row.of_turn(self._prompt[:1], self._prompt[1:])
        return not self._policy.logprob_model.compute_logprobs([row]).logp.isfinite().all()

    def gap(self) -> float:
        """The largest difference in log-probability, if it is within the limit."""
        logprob_model = self._policy.logprob_model
        replies = logprob_model.ranks.run_on_rank0(self._sample)
        rows = [Row.of_turn(self._prompt, tuple(ids)) for _, ids, _ in replies]
        expected = logprob_model.compute_logprobs(rows, _TEMPERATURE).logp.tolist()
        gap, url = max(
            (abs(theirs - ours), url)
            for (url, _, reported), own in zip(replies, expected, strict=True)
            for theirs, ours in zip(reported, own, strict=False)
        )
        limit = self._pool.settings.max_gap or rounding_error(self._policy.model)
        if not gap <= limit:
            raise TrimtabError(
                f"{url} is not sampling from the policy: its log-probs are off by {gap:.2g}, "
                f"and sampler.max_gap allows {limit:g}. Either the weights did not arrive, or it "
                "runs without --logprobs-mode processed_logprobs, or in another precision."
            )
        return float(gap)

    def _sample(self) -> list[tuple[str, list[int], list[float]]]:
        length, stops = self._reply_tokens, frozenset[int]()
        return [
            (client.url, *client.complete(self._prompt, seed, _TEMPERATURE, length, stops))
            for client in self._pool.clients
            for seed in _SEEDS
        ]


_FENCE = "```"


class VllmSampler(Sampler):
    def __init__(self, pool: ServerPool, policy: Policy, longest: int) -> None:
        self.concurrency = pool.settings.concurrency
        self._pool, self._policy, self._probe = pool, policy, Probe(pool, policy, longest)
        self._gate, self._revision = WeightUpdateLock(), -1
        self._has_diverged, self._is_checked = False, False
        self._servers: dict[int, int] = {}
        self._turn = count(policy.logprob_model.ranks.rank)

    def update_weights(self, version: int) -> None:
        logprob_model = self._policy.logprob_model
        with self._gate.updating():
            self._is_checked = False
            logprob_model.ranks.gather(None)  # Now no rank has a request under way.
            if self._revision != logprob_model.revision:
                # A server would fail on such weights. It is for the guard to deal with them.
                self._has_diverged = self._probe.has_diverged()
                if not self._has_diverged:
                    self._pool.load(self._policy)
                self._revision, self._servers = logprob_model.revision, {}
            else:
                self._pool.wake()
            self.metrics = {} if self._has_diverged else {"probe_gap": self._probe.gap()}
            self.version, self._is_checked = version, True

    def sleep(self) -> None:
        if not self._has_diverged:
            self._pool.sleep()

    def sample(
        self, requests: Sequence[SamplingRequest], temperature: float, max_tokens: int
    ) -> list[SamplingResult]:
        with self._gate.sampling():
            if not self._is_checked:
                raise TrimtabError("The sampler's last weight sync failed.")
            if self._has_diverged:
                raise DivergedError("The model's logits are not finite: its weights have diverged.")
            return [self._sample(request, temperature, max_tokens) for request in requests]

    def _client_for(self, group: int) -> VllmClient:
        """A group stays with one server, which has its prefix. Groups take the servers in turn."""
        if group not in self._servers:
            self._servers.setdefault(group, next(self._turn))
        return self._pool.clients[self._servers[group] % len(self._pool.clients)]

    def _sample(
        self, request: SamplingRequest, temperature: float, max_tokens: int
    ) -> SamplingResult:
        client, stop_ids = self._client_for(request.group), self._policy.chat_tokenizer.stop_ids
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
                    return SamplingResult(
                        tuple(ids), tuple(logprobs), StopReason.END_OF_REPLY, self.version
                    )
        return SamplingResult(tuple(ids), tuple(logprobs), StopReason.REPLY_LIMIT, self.version)
