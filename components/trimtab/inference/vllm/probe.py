"""Checks that vLLM servers sample from the trainer's weights."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from trimtab.episodes import Ids, ImageToken, Row
from trimtab.errors import TrimtabError
from trimtab.images import content_of
from trimtab.inference.vllm.pool import ServerPool
from trimtab.models.policy import Policy
from trimtab.models.vision import plain_image

# The prompt is fixed, and longer than a block of the prefix cache, so a stale cache would show.
_TEXT = "Tell me what you see around you, and what you are going to do next. " * 12
_PROMPT_TOKENS = 160
_CAPTION_CHARACTERS = 140
_REPLY_TOKENS = 16
_TEMPERATURE = 1.3  # At 1, a server whose log-probs ignore the temperature would pass.
_FIRST_SEEDS, _SECOND_SEEDS = range(4), range(4, 12)
_FP32_MAX_GAP = 1e-3
_BF16_MAX_MEAN_GAP = 0.1


class Gap(NamedTuple):
    """The absolute differences between one server's log-probabilities and the trainer's."""

    url: str
    largest: float
    mean: float


class Probe:
    """Compares the servers' log-probabilities with the trainer's, on a fixed prompt."""

    def __init__(self, pool: ServerPool, policy: Policy, max_total_tokens: int) -> None:
        self._pool, self._policy = pool, policy
        self._reply_tokens = min(_REPLY_TOKENS, max_total_tokens // 2)
        question = policy.chat_tokenizer.encode_prompt([{"role": "user", "content": _TEXT}])
        self._prompt = _shorten(
            question, min(_PROMPT_TOKENS, max_total_tokens - self._reply_tokens)
        )
        self._images = policy.chat_tokenizer.image_processor
        if self._images:  # A picture checks the tower's weights and the positions too.
            content = content_of(plain_image(), _TEXT[:_CAPTION_CHARACTERS])
            shown = policy.chat_tokenizer.encode_prompt([{"role": "user", "content": content}])
            fits = len(shown) + self._reply_tokens <= max_total_tokens
            self._prompt = shown if fits else self._prompt
        self._max_gap, self._max_mean_gap = pool.settings.max_gap, pool.settings.max_mean_gap
        if not (self._max_gap or self._max_mean_gap):
            if policy.model.dtype == torch.float32:
                self._max_gap = _FP32_MAX_GAP
            else:  # In bf16 a single token can be off by more than any useful limit.
                self._max_mean_gap = _BF16_MAX_MEAN_GAP

    def has_diverged(self) -> bool:
        """Says whether the trainer's log-probabilities are not finite."""
        trained = (False, *(not isinstance(each, ImageToken) for each in self._prompt[1:]))
        row = Row(self._prompt, trained)
        return not self._policy.logprob_model.compute_logprobs([row]).logp.isfinite().all()

    def check(self) -> dict[str, float]:
        """Returns the probe's metrics, or raises if a server is off in two probes in a row."""
        gaps = self._measure(_FIRST_SEEDS)
        if is_repeated := any(map(self._excess, gaps)):
            gaps = self._measure(_SECOND_SEEDS)
        for gap in gaps:
            if excess := self._excess(gap):
                raise TrimtabError(
                    f"{gap.url} is not sampling from the policy: in a second probe, its log-probs "
                    f"are off by {excess}. Either the weights did not arrive, or it runs without "
                    "--logprobs-mode processed_logprobs, or in another precision."
                )
        return {
            "probe_gap": max(gap.largest for gap in gaps),
            "probe_gap_mean": max(gap.mean for gap in gaps),
            "probe_repeated": float(is_repeated),
        }

    def _excess(self, gap: Gap) -> str | None:
        """Describes the limit that the gap breaks, if any. NaN breaks every limit."""
        if (limit := self._max_gap) and not gap.largest <= limit:
            return f"up to {gap.largest:.2g}, and sampler.max_gap allows {limit:g}"
        if (limit := self._max_mean_gap) and not gap.mean <= limit:
            return f"{gap.mean:.2g} on average, and sampler.max_mean_gap allows {limit:g}"
        return None

    def _measure(self, seeds: Sequence[int]) -> list[Gap]:
        logprob_model = self._policy.logprob_model
        replies = logprob_model.ranks.run_on_rank0(lambda: self._sample(seeds))
        rows = [Row.of_turn(self._prompt, tuple(ids)) for _, ids, _ in replies]
        expected = logprob_model.compute_logprobs(rows, _TEMPERATURE).logp.tolist()
        errors: dict[str, list[float]] = {}
        for (url, _, reported), computed in zip(replies, expected, strict=True):
            pairs = zip(reported, computed, strict=False)
            errors.setdefault(url, []).extend(abs(theirs - ours) for theirs, ours in pairs)
        return [Gap(url, float(np.max(each)), float(np.mean(each))) for url, each in errors.items()]

    def _sample(self, seeds: Sequence[int]) -> list[tuple[str, list[int], list[float]]]:
        rest = _TEMPERATURE, self._reply_tokens, frozenset[int]()
        return [
            (client.url, *client.complete(self._prompt, seed, *rest, image_processor=self._images))
            for client in self._pool.clients
            for seed in seeds
        ]


def _shorten(prompt: Ids, length: int) -> Ids:
    """Cuts the middle out of a long prompt. Without its BOS, a model magnifies rounding errors."""
    head = (length + 1) // 2
    return prompt[:head] + prompt[head + max(0, len(prompt) - length) :]
