"""Samples from vLLM servers, and checks after each weight update that they match the trainer."""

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

_FENCE = "```"

# The prompt is fixed, and longer than a block of the prefix cache, so a stale cache would show.
_PROBE_TEXT = "Tell me what you see around you, and what you are going to do next. " * 12
_PROBE_PROMPT_TOKENS = 160
_PROBE_REPLY_TOKENS = 16
_PROBE_SEEDS = range(4)
_PROBE_TEMPERATURE = 1.3  # At 1, a server whose log-probs ignore the temperature would pass.


class WeightUpdateLock:
    """A readers-writer lock that makes every reply come from exactly one policy version."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._in_flight, self._is_updating = 0, False

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Waits for any weight update to end. Many threads may hold this at once."""
        with self._condition:
            self._condition.wait_for(lambda: not self._is_updating)
            self._in_flight += 1
        try:
            yield
        finally:
            with self._condition:
                self._in_flight -= 1
                self._condition.notify_all()

    @contextmanager
    def updating(self) -> Iterator[None]:
        """Blocks new requests, and waits for those in flight to finish."""
        try:
            with self._condition:
                self._is_updating = True
                self._condition.wait_for(lambda: not self._in_flight)
            yield
        finally:
            with self._condition:
                self._is_updating = False
                self._condition.notify_all()


class Probe:
    """Compares the servers' log-probabilities with the trainer's, on a fixed prompt."""

    def __init__(self, pool: ServerPool, policy: Policy, max_total_tokens: int) -> None:
        self._pool, self._policy = pool, policy
        self._reply_tokens = min(_PROBE_REPLY_TOKENS, max_total_tokens // 2)
        question = policy.chat_tokenizer.encode_prompt([{"role": "user", "content": _PROBE_TEXT}])
        self._prompt: Ids = question[
            -min(_PROBE_PROMPT_TOKENS, max_total_tokens - self._reply_tokens) :
        ]

    def has_diverged(self) -> bool:
        """Says whether the trainer's log-probabilities are not finite."""
        row = Row.of_turn(self._prompt[:1], self._prompt[1:])
        return not self._policy.logprob_model.compute_logprobs([row]).logp.isfinite().all()

    def gap(self) -> float:
        """Returns the largest difference in log-probability, and raises if it is too large."""
        logprob_model = self._policy.logprob_model
        replies = logprob_model.ranks.run_on_rank0(self._sample)
        rows = [Row.of_turn(self._prompt, tuple(ids)) for _, ids, _ in replies]
        expected = logprob_model.compute_logprobs(rows, _PROBE_TEMPERATURE).logp.tolist()
        gap, url = max(
            (abs(server_logp - trainer_logp), url)
            for (url, _, reported), computed in zip(replies, expected, strict=True)
            for server_logp, trainer_logp in zip(reported, computed, strict=False)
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
            (client.url, *client.complete(self._prompt, seed, _PROBE_TEMPERATURE, length, stops))
            for client in self._pool.clients
            for seed in _PROBE_SEEDS
        ]


class VllmSampler(Sampler):
    """Samples from a `ServerPool`. Many threads may call `sample` at once."""

    def __init__(self, pool: ServerPool, policy: Policy, max_total_tokens: int) -> None:
        self.concurrency = pool.settings.concurrency
        self._pool, self._policy, self._probe = pool, policy, Probe(pool, policy, max_total_tokens)
        self._lock, self._revision = WeightUpdateLock(), -1
        self._has_diverged, self._is_checked = False, False
        self._server_of_group: dict[int, int] = {}
        self._next_server = count(policy.logprob_model.ranks.rank)

    def update_weights(self, version: int) -> None:
        logprob_model = self._policy.logprob_model
        with self._lock.updating():
            self._is_checked = False
            logprob_model.ranks.gather(None)  # After this, no rank has a request in flight.
            if self._revision != logprob_model.revision:
                # A server would crash on diverged weights. The guard handles them instead.
                self._has_diverged = self._probe.has_diverged()
                if not self._has_diverged:
                    self._pool.load(self._policy)
                self._revision, self._server_of_group = logprob_model.revision, {}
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
        with self._lock.sampling():
            if not self._is_checked:
                raise TrimtabError("The sampler's last weight sync failed.")
            if self._has_diverged:
                raise DivergedError("The model's logits are not finite: its weights have diverged.")
            return [self._sample(request, temperature, max_tokens) for request in requests]

    def _client_for(self, group: int) -> VllmClient:
        """Assigns groups to servers round-robin. A group keeps its server, which has its prefix."""
        if group not in self._server_of_group:
            self._server_of_group.setdefault(group, next(self._next_server))
        return self._pool.clients[self._server_of_group[group] % len(self._pool.clients)]

    def _sample(
        self, request: SamplingRequest, temperature: float, max_tokens: int
    ) -> SamplingResult:
        client, stop_ids = self._client_for(request.group), self._policy.chat_tokenizer.stop_ids
        is_complete, ids, logprobs = request.is_complete, list[int](), list[float]()
        # A server cannot tell a closing fence from an opening one, so it stops at every fence.
        stop_texts = [_FENCE] if is_complete else []
        while tokens_left := max_tokens - len(ids):
            prompt, seed = request.prompt + tuple(ids), derive_seed(request.seed, len(ids))
            completion = client.complete(
                prompt, seed, temperature, tokens_left, stop_ids, stop_texts
            )
            for token, logprob in zip(*completion, strict=True):
                ids.append(token)
                logprobs.append(logprob)
                if token in stop_ids or (is_complete and is_complete(ids)):
                    return SamplingResult(
                        tuple(ids), tuple(logprobs), StopReason.END_OF_REPLY, self.version
                    )
        return SamplingResult(tuple(ids), tuple(logprobs), StopReason.REPLY_LIMIT, self.version)
