"""Samples from vLLM servers, and checks after each weight update that they match the trainer."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count

from trimtab.chat.tokenization import ChatTokenizer
from trimtab.episodes import StopReason
from trimtab.errors import DivergedError, TrimtabError
from trimtab.inference.base import Sampler, SamplingRequest, SamplingResult
from trimtab.inference.vllm.client import VllmClient
from trimtab.inference.vllm.pool import ServerPool
from trimtab.inference.vllm.probe import Probe
from trimtab.models.policy import Policy
from trimtab.utils.hashing import derive_seed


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
            self.metrics = {} if self._has_diverged else self._probe.check()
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
        client, tokenizer = self._client_for(request.group), self._policy.chat_tokenizer
        result = _sample_from(client, request, temperature, max_tokens, tokenizer)
        return replace(result, version=self.version)


class FixedVllmSampler(Sampler):
    """Samples from one server whose weights never change, as in `trimtab serve`."""

    def __init__(self, client: VllmClient, chat_tokenizer: ChatTokenizer, concurrency: int) -> None:
        self._client, self._tokenizer, self.concurrency = client, chat_tokenizer, concurrency

    def update_weights(self, version: int) -> None:
        raise TrimtabError("A served model takes no new weights.")

    def sleep(self) -> None:
        self._client.sleep()

    def sample(
        self, requests: Sequence[SamplingRequest], temperature: float, max_tokens: int
    ) -> list[SamplingResult]:
        client, tokenizer = self._client, self._tokenizer
        return [_sample_from(client, each, temperature, max_tokens, tokenizer) for each in requests]


def _sample_from(
    client: VllmClient,
    request: SamplingRequest,
    temperature: float,
    max_tokens: int,
    chat_tokenizer: ChatTokenizer,
) -> SamplingResult:
    stop_ids, images = chat_tokenizer.stop_ids, chat_tokenizer.image_processor
    is_complete, ids, logprobs = request.is_complete, list[int](), list[float]()
    # A stop text need not end the reply, as with a fence that opens a block. Sampling then goes on.
    while tokens_left := (request.max_tokens or max_tokens) - len(ids):
        prompt, seed = request.prompt + tuple(ids), derive_seed(request.seed, len(ids))
        completion = client.complete(
            prompt,
            seed,
            temperature,
            tokens_left,
            stop_ids,
            request.stop_texts,
            request.options,
            images,
        )
        for token, logprob in zip(*completion, strict=True):
            ids.append(token)
            logprobs.append(logprob)
            if token in stop_ids or (is_complete and is_complete(ids)):
                return SamplingResult(tuple(ids), tuple(logprobs), StopReason.END_OF_REPLY)
    return SamplingResult(tuple(ids), tuple(logprobs), StopReason.REPLY_LIMIT)
