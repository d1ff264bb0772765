"""Chooses tokens from logits, for both local samplers.

Each sequence has its own seeded generator, and each token uses exactly one uniform number from
it. A reply therefore does not depend on the other sequences in its batch.
"""

import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trimtab.chat.grammar import TokenSet
from trimtab.episodes import StopReason
from trimtab.errors import DivergedError
from trimtab.inference.base import SamplingRequest, SamplingResult


class SampledTokens(NamedTuple):
    """The result of `sample_tokens`."""

    ids: list[int]
    """The sampled token of each sequence."""
    logprobs: list[float]
    """Its log-probability, after the temperature and any restriction to allowed tokens."""
    top_ids: list[int]
    """The likeliest token of each row of logits, without any restriction."""
    top_logprobs: list[float]


def sample_tokens(
    logits: Tensor,
    temperature: float,
    rows: Sequence[int],
    uniforms: Sequence[float],
    allowed: Sequence[TokenSet | None],
) -> SampledTokens:
    """Samples one token for each sequence by inverting the cumulative distribution.

    The likeliest token comes first in that distribution, and the others follow in the order of
    their ids. So a sequence gets the likeliest token exactly when its uniform number is below that
    token's probability, which `SequenceState.try_append_top` relies on. This implementation
    searches on the CPU, and is the reference for any other.

    Args:
        logits: The next-token logits, of shape `[num_rows, vocab_size]`, on any device.
        temperature: Divides the logits. At 0 they are left as they are.
        rows: For each sequence, its row of `logits`. Sequences with equal prefixes may share one.
        uniforms: For each sequence, a number in [0, 1). 0 selects the likeliest token.
        allowed: For each sequence, the sorted ids that it may sample, or None for all of them.

    Raises:
        DivergedError: If a row of logits gives no valid distribution.
    """
    log_softmax = (logits.float() / (temperature or 1.0)).log_softmax(dim=-1)
    if log_softmax[:, 0].isnan().any():  # One bad logit makes its whole row NaN.
        raise DivergedError("The model's logits are not finite: its weights have diverged.")
    logprobs = log_softmax.cpu().numpy()
    top_ids = logprobs.argmax(axis=1)
    top_logprobs = logprobs[np.arange(len(logprobs)), top_ids]
    sampled = SampledTokens([], [], top_ids.tolist(), top_logprobs.tolist())
    for row, uniform, candidates in zip(rows, uniforms, allowed, strict=True):
        if candidates is None:
            token, logprob = _invert_cdf(logprobs[row], sampled.top_ids[row], uniform)
        else:
            restricted = logprobs[row][candidates]
            restricted = restricted - np.logaddexp.reduce(restricted)
            index, logprob = _invert_cdf(restricted, int(restricted.argmax()), uniform)
            token = int(candidates[index])
        sampled.ids.append(token)
        sampled.logprobs.append(logprob)
    return sampled


def _invert_cdf(logprobs: NDArray[np.float32], top: int, uniform: float) -> tuple[int, float]:
    index, top_probability = top, math.exp(logprobs[top])
    if uniform >= top_probability:
        others = np.exp(logprobs, dtype=np.float64)
        others[top] = 0
        cumulative = others.cumsum()
        point = (uniform - top_probability) / (1 - top_probability) * cumulative[-1]
        if point < cumulative[-1]:
            index = int(cumulative.searchsorted(point, side="right"))
    return index, float(logprobs[index])


class SequenceState:
    """Holds a reply while it is being sampled, with its random generator and stop conditions."""

    def __init__(
        self,
        request: SamplingRequest,
        temperature: float,
        max_tokens: int,
        stop_ids: frozenset[int],
    ) -> None:
        self.request = request
        self.ids: list[int] = []
        self.stop_reason: StopReason | None = None
        self._logprobs: list[float] = []
        self._max_tokens = request.max_tokens or max_tokens
        self._stop_ids = stop_ids
        self._draw_uniform = random.Random(request.seed).random if temperature else lambda: 0.0
        self._drawn_early: list[float] = []
        self.uniform = self._draw_uniform()
        """The number that decides the next token."""

    def upcoming_uniforms(self, count: int) -> list[float]:
        """Returns the numbers that will decide the next `count` tokens."""
        early = self._drawn_early
        early += [self._draw_uniform() for _ in range(count - 1 - len(early))]
        return [self.uniform, *early[: count - 1]]

    def allowed_tokens(self) -> TokenSet | None:
        """Returns the tokens that the grammar allows next, or None if there is no grammar."""
        grammar = self.request.grammar
        return grammar.allowed_after(self.ids) if grammar else None

    def append(self, token: int, logprob: float) -> None:
        """Appends a token, draws the next uniform number, and checks the stop conditions."""
        self.ids.append(token)
        self._logprobs.append(logprob)
        self.uniform = self._drawn_early.pop(0) if self._drawn_early else self._draw_uniform()
        is_complete = self.request.is_complete
        if token in self._stop_ids or (is_complete and is_complete(self.ids)):
            self.stop_reason = StopReason.END_OF_REPLY
        elif len(self.ids) == self._max_tokens:
            self.stop_reason = StopReason.REPLY_LIMIT

    def append_forced(self) -> None:
        """Appends tokens for as long as the grammar allows only one."""
        grammar = self.request.grammar
        while (
            grammar and not self.stop_reason and len(only := grammar.allowed_after(self.ids)) == 1
        ):
            self.append(int(only[0]), 0.0)

    def try_append_top(self, token: int, logprob: float) -> bool:
        """Appends the likeliest token if `sample_tokens` would choose it, and says whether it did.

        This needs no logits, so a sampler can answer most steps from its cache.
        """
        if self.request.grammar or self.uniform >= math.exp(logprob):
            return False
        self.append(token, logprob)
        return True

    def result(self, version: int) -> SamplingResult:
        """Returns the finished reply."""
        assert self.stop_reason is not None
        return SamplingResult(tuple(self.ids), tuple(self._logprobs), self.stop_reason, version)


def extend_sequences(
    sequences: Sequence[SequenceState], logits: Tensor, rows: Sequence[int], temperature: float
) -> SampledTokens:
    """Samples one token for each sequence and appends it. See `sample_tokens` for the arguments."""
    uniforms = [sequence.uniform for sequence in sequences]
    allowed = [sequence.allowed_tokens() for sequence in sequences]
    sampled = sample_tokens(logits, temperature, rows, uniforms, allowed)
    for sequence, token, logprob in zip(sequences, sampled.ids, sampled.logprobs, strict=True):
        sequence.append(token, logprob)
    return sampled
