"""Computes the output layer and its log-softmax over one slice of the vocabulary at a time.

No more than one slice's logits ever exist, and the backward pass computes them again. So memory
does not grow with the vocabulary, and on a CPU the work on each slice stays in the cache.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from trimtab.episodes import Ids
from trimtab.models.devices import to_device
from trimtab.models.kernels.compilation import compiled
from trimtab.models.kernels.cpu_linear import linear
from trimtab.models.processor import banned_ids

LOGITS_PER_SLICE = {"cpu": 1 << 20, "cuda": 1 << 27}
_MIN_SLICE_WIDTH = 512
_BANNED_LOGIT = -1e9  # With minus infinity, the entropy would be NaN.


@dataclass(frozen=True)
class OutputHead:
    """Holds a model's output layer, and what the model does to that layer's result."""

    layer: Any
    scale: float = 1.0
    softcap: float | None = None
    banned: Ids = ()
    """The tokens that get no probability."""

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        config = model.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
        softcap = getattr(config, "final_logit_softcapping", None)
        return cls(model.get_output_embeddings(), scale, softcap, banned_ids(model.config))

    def __call__(self, states: Tensor, temperature: float = 1.0) -> Tensor:
        """Maps hidden states, [states, hidden], to fp32 logits, [states, vocabulary]."""
        raw = ban_tokens(self.layer(states), self.banned)
        return _logits(raw, self.scale, self.softcap, temperature)


def ban_tokens(logits: Tensor, banned: Ids, start: int = 0) -> Tensor:
    """Takes all probability from some tokens, in place. Column 0 of `logits` is token `start`."""
    for token in banned:
        if 0 <= token - start < logits.shape[-1]:
            logits[..., token - start].fill_(_BANNED_LOGIT)
    return logits


def chunked_logprobs(
    head: OutputHead,
    states: Tensor,
    state_index: NDArray[np.int64],
    targets: NDArray[np.int64],
    temperature: float,
    compile: bool = False,
) -> tuple[Tensor, Tensor]:
    """Returns the log-probability of each target token, and the entropy of its distribution.

    Args:
        head: The output layer, with a weight of [vocabulary, hidden].
        states: The distinct hidden states, [states, hidden].
        state_index: For each target, the row of `states` that predicts it, [targets].
        targets: The token ids, [targets].
        temperature: Divides the logits.
        compile: Whether `torch.compile` fuses the work on each slice.

    Returns:
        Two float32 tensors of shape [targets], both with gradients.
    """
    device, count = states.device, max(len(states), 1)
    distinct, pair_index = np.unique(targets * count + state_index, return_inverse=True)
    tokens, rows = np.divmod(distinct, count)
    transform = head.scale, head.softcap, float(temperature)
    pairs = _Pairs(tokens, to_device(tokens, device), to_device(rows, device), head.banned)
    apply: Callable[..., tuple[Tensor, Tensor]] = _ChunkedLogprobs.apply
    logp, entropy = apply(states, head.layer.weight, head.layer.bias, pairs, transform, compile)
    # Unlike plain indexing, index_select sums repeated indices' gradients in a fixed order.
    return (
        logp.index_select(0, to_device(pair_index, device)),
        entropy.index_select(0, to_device(state_index, device)),
    )


@dataclass(frozen=True)
class _Pairs:
    """Holds the distinct pairs of a state and a target, sorted by target."""

    host_tokens: NDArray[np.int64]
    """A copy on the host, so that finding a slice's pairs reads nothing from the device."""
    tokens: Tensor
    rows: Tensor
    banned: Ids


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        pairs: _Pairs,
        transform: tuple[float, float | None, float],
        compile: bool,
    ) -> tuple[Tensor, Tensor]:
        statistics = compiled(_softmax_statistics) if compile else _softmax_statistics
        # Nothing that the loop allocates may outlive its slice. On a CPU, a small tensor that stays
        # splits the heap block that the slice freed, and every slice then takes new memory.
        count = math.ceil(len(weight) / _slice_width(states))
        slice_stats = states.new_empty((3, count, len(states)), dtype=torch.float32)
        raw_target = states.new_empty(len(pairs.rows))
        for index, (_, raw, pair_slice, entries) in enumerate(_slices(states, weight, bias, pairs)):
            raw_target[pair_slice] = raw[entries]
            slice_stats[:, index] = torch.stack(statistics(raw, *transform))
        # Merge the slices' log-sum-exp statistics, each taken relative to its own maximum.
        slice_max, slice_sum_exp, slice_weighted_sum = slice_stats
        max_logit = slice_max.amax(dim=0)
        scale = (shift := slice_max - max_logit).exp()
        sum_exp = (scale * slice_sum_exp).sum(dim=0)
        weighted_sum = (scale * (slice_weighted_sum + shift * slice_sum_exp)).sum(dim=0)
        entropy = sum_exp.log() - weighted_sum / sum_exp
        ctx.save_for_backward(states, weight, bias, raw_target, max_logit + sum_exp.log(), entropy)
        ctx.pairs, ctx.transform, ctx.compile = pairs, transform, compile
        shifted = _logits(raw_target, *transform) - max_logit[pairs.rows]
        return shifted - sum_exp.log()[pairs.rows], entropy

    @staticmethod
    def backward(ctx: Any, grad_logp: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, raw_target, logsumexp, entropy = ctx.saved_tensors
        pairs, transform = ctx.pairs, ctx.transform
        gradient = compiled(_grad_raw) if ctx.compile else _grad_raw
        constant = (grad_entropy * entropy).index_add(0, pairs.rows, grad_logp).neg()
        by_state = logsumexp, constant, -grad_entropy
        # A target's two terms nearly cancel when it is likely, so they are added before rounding.
        by_pair = [each[pairs.rows] for each in by_state]
        grad_target = _grad_raw(raw_target, by_pair, transform, grad_logp)
        columns = [each[:, None] for each in by_state]
        grad_states = torch.zeros_like(states, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for vocab_slice, raw, pair_slice, entries in _slices(states, weight, bias, pairs):
            grad_raw = gradient(raw, columns, transform)
            grad_raw[entries] = grad_target[pair_slice]
            grad_states += linear(grad_raw, weight[vocab_slice].T)
            if grad_weight is not None:
                torch.mm(grad_raw.T, states, out=grad_weight[vocab_slice])
            if grad_bias is not None:
                grad_bias[vocab_slice] = grad_raw.sum(dim=0)
        return grad_states.to(states.dtype), grad_weight, grad_bias, None, None, None


def _slices(
    states: Tensor, weight: Tensor, bias: Tensor | None, pairs: _Pairs
) -> Iterator[tuple[slice, Tensor, slice, tuple[Tensor, Tensor]]]:
    """Yields each vocabulary slice, the layer's raw output for it, and the pairs that fall into it.

    The output is [states, slice width]. The pairs come as a slice, and as an index into the output.
    """
    width = _slice_width(states)
    columns = pairs.tokens % width
    for start in range(0, len(weight), width):
        vocab_slice = slice(start, start + width)
        own = slice(*pairs.host_tokens.searchsorted([start, start + width]).tolist())
        raw = linear(states, weight[vocab_slice].detach())
        raw = raw if bias is None else raw + bias[vocab_slice]
        yield (
            vocab_slice,
            ban_tokens(raw, pairs.banned, start),
            own,
            (pairs.rows[own], columns[own]),
        )


def _slice_width(states: Tensor) -> int:
    affordable = LOGITS_PER_SLICE[states.device.type] // max(len(states), 1)
    return max(_MIN_SLICE_WIDTH, affordable) // 64 * 64


def _logits(raw: Tensor, scale: float, softcap: float | None, temperature: float) -> Tensor:
    if softcap:
        return (raw.float() * (scale / softcap)).tanh() * (softcap / temperature)
    return raw.float() if scale == temperature else raw.float() * (scale / temperature)


def _softmax_statistics(
    raw: Tensor, scale: float, softcap: float | None, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each row's maximum logit, and the sums of e^x and x e^x for x relative to it."""
    logits = _logits(raw, scale, softcap, temperature)
    max_logit = logits.amax(dim=1)
    exp_logits = (logits := logits - max_logit[:, None]).exp()
    return max_logit, exp_logits.sum(dim=1), logits.mul_(exp_logits).sum(dim=1)


def _grad_raw(
    raw: Tensor,
    by_state: list[Tensor],
    transform: tuple[float, float | None, float],
    grad_logp: Tensor | None = None,
) -> Tensor:
    """A logit's gradient is p * (constant + logp_coef * log p), plus `grad_logp` for a target."""
    (logsumexp, constant, logp_coef), (scale, softcap, temperature) = by_state, transform
    logits = _logits(raw, scale, softcap, temperature)
    logp = logits - logsumexp
    grad = torch.addcmul(constant, logp_coef, logp).mul_(logp.exp_())
    if grad_logp is not None:
        grad += grad_logp
    if softcap:
        grad *= 1 - (logits * (temperature / softcap)).square()
    return (grad if scale == temperature else grad.mul_(scale / temperature)).to(raw.dtype)
