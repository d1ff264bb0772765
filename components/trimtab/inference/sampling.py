"""Draws a reply token by token from its own seed, whatever else is in the batch."""

import math
import random

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from trimtab.episodes import StopReason
from trimtab.errors import DivergedError
from trimtab.inference.base import SamplingRequest, SamplingResult

Logprobs = NDArray[np.float32]


def to_logprobs(logits: Tensor, temperature: float) -> Logprobs:
    logprobs = (logits.float() / (temperature or 1.0)).log_softmax(dim=-1)
    if logprobs[:, 0].isnan().any():  # One bad logit spoils its whole row.
        raise DivergedError("The model's logits are not finite: its weights have diverged.")
    return logprobs.cpu().numpy()


class SequenceState:
    """Each token takes one uniform number through the cumulative distribution.

    The likeliest token comes first in that order, so most draws need only its probability.
    """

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
        self._max_tokens = max_tokens
        self._stop_ids = stop_ids
        self._roll = random.Random(request.seed).random if temperature else lambda: 0.0
        self._uniform = self._roll()

    def take_forced(self) -> None:
        """Appends the tokens about which the grammar leaves no choice."""
        grammar = self.request.grammar
        while (
            grammar and not self.stop_reason and len(only := grammar.allowed_after(self.ids)) == 1
        ):
            self._append(int(only[0]), 0.0)

    def take_if_likeliest(self, token: int, logprob: float) -> bool:
        """Appends the likeliest token if `draw` would, and says whether it did."""
        if self.request.grammar or self._uniform >= math.exp(logprob):
            return False
        self._append(token, logprob)
        return True

    def draw(self, logprobs: Logprobs) -> None:
        if not self.request.grammar:
            self._append(*_pick(logprobs, self._uniform))
            return
        allowed = self.request.grammar.allowed_after(self.ids)
        among = logprobs[allowed]
        index, logprob = _pick(among - np.logaddexp.reduce(among), self._uniform)
        self._append(int(allowed[index]), logprob)

    def finish(self, version: int) -> SamplingResult:
        assert self.stop_reason is not None
        return SamplingResult(tuple(self.ids), tuple(self._logprobs), self.stop_reason, version)

    def _append(self, token: int, logprob: float) -> None:
        self.ids.append(token)
        self._logprobs.append(logprob)
        self._uniform = self._roll()
        is_complete = self.request.is_complete
        if token in self._stop_ids or (is_complete and is_complete(self.ids)):
            self.stop_reason = StopReason.END_OF_REPLY
        elif len(self.ids) == self._max_tokens:
            self.stop_reason = StopReason.REPLY_LIMIT


def _pick(logprobs: Logprobs, uniform: float) -> tuple[int, float]:
    index = int(logprobs.argmax())
    likeliest = math.exp(logprobs[index])
    if uniform >= likeliest:
        others = np.exp(logprobs, dtype=np.float64)
        others[index] = 0
        cumulative = others.cumsum()
        point = (uniform - likeliest) / (1 - likeliest) * cumulative[-1]
        if point < cumulative[-1]:
            index = int(cumulative.searchsorted(point, side="right"))
    return index, float(logprobs[index])
