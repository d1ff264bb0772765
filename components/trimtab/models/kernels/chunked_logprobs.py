"""Computes the output layer and its log-softmax over one slice of the vocabulary at a time.

No more than one slice's logits ever exist, and the backward pass computes them again. So memory
does not grow with the vocabulary, and the work on each slice stays in the processor's cache.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trimtab.models.kernels.onednn_linear import linear

_LOGITS_PER_SLICE = {"cpu": 1 << 20, "cuda": 1 << 26}
_MIN_SLICE_WIDTH = 512


def chunked_logprobs(
    head: torch.nn.Module, states: Tensor, state_index: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """Returns the log-probability of each target token, and the entropy of its distribution.

    Args:
        head: The output layer, with a weight of [vocabulary, hidden].
        states: The distinct hidden states, [states, hidden].
        state_index: For each target, the row of `states` that predicts it, [targets].
        targets: The token ids, [targets].
        temperature: Divides the logits.

    Returns:
        Two float32 tensors of shape [targets], both with gradients.
    """
    apply: Callable[..., tuple[Tensor, Tensor]] = _ChunkedLogprobs.apply
    logp, entropy = apply(states, head.weight, head.bias, state_index, targets, temperature)
    # Unlike plain indexing, index_select sums repeated indices' gradients in a fixed order.
    return logp, entropy.index_select(0, state_index)


class _ChunkedLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        state_index: Tensor,
        targets: Tensor,
        temperature: float,
    ) -> tuple[Tensor, Tensor]:
        target_logits, slice_stats = states.new_zeros(len(targets), dtype=torch.float32), []
        for _, logits, in_slice, flat_index in _slices(
            states, weight, bias, state_index, targets, temperature
        ):
            target_logits[in_slice] = logits.flatten()[flat_index]
            max_logit = logits.amax(dim=1)
            exp_logits = logits.sub_(max_logit[:, None]).exp()
            slice_stats.append(
                torch.stack([max_logit, exp_logits.sum(dim=1), exp_logits.mul_(logits).sum(dim=1)])
            )
        # Merge the slices' log-sum-exp statistics, each taken relative to its own maximum.
        slice_max, slice_sum_exp, slice_weighted_sum = torch.stack(slice_stats, dim=1)
        max_logit = slice_max.amax(dim=0)
        scale = (shift := slice_max - max_logit).exp()
        sum_exp = (scale * slice_sum_exp).sum(dim=0)
        weighted_sum = (scale * (slice_weighted_sum + shift * slice_sum_exp)).sum(dim=0)
        entropy = sum_exp.log() - weighted_sum / sum_exp
        logsumexp = max_logit + sum_exp.log()
        ctx.save_for_backward(states, weight, bias, state_index, targets, logsumexp, entropy)
        ctx.temperature = temperature
        return (target_logits - max_logit[state_index]) - sum_exp.log()[state_index], entropy

    @staticmethod
    def backward(ctx: Any, grad_logp: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, state_index, targets, logsumexp, entropy = ctx.saved_tensors
        grad_logp, grad_entropy = grad_logp / ctx.temperature, grad_entropy / ctx.temperature
        # A logit's gradient is p * (constant + logp_coef * log p), plus grad_logp for a target.
        logp_coef = -grad_entropy[:, None]
        constant = (grad_entropy * entropy).index_add(0, state_index, grad_logp).neg()[:, None]
        grad_states = torch.zeros_like(states, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for vocab_slice, logits, in_slice, flat_index in _slices(
            states, weight, bias, state_index, targets, ctx.temperature
        ):
            logits.sub_(logsumexp[:, None])
            grad_logits = torch.addcmul(constant, logp_coef, logits).mul_(logits.exp_())
            grad_logits.view(-1).index_add_(0, flat_index, grad_logp[in_slice])
            grad_logits = grad_logits.to(states.dtype)
            grad_states += linear(grad_logits, weight[vocab_slice].T)
            if grad_weight is not None:
                torch.mm(grad_logits.T, states, out=grad_weight[vocab_slice])
            if grad_bias is not None:
                grad_bias[vocab_slice] = grad_logits.sum(dim=0)
        return grad_states.to(states.dtype), grad_weight, grad_bias, None, None, None


def _slices(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state_index: Tensor,
    targets: Tensor,
    temperature: float,
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Yields each vocabulary slice, its logits, and the targets that fall into it.

    The logits are [states, slice width]. The targets are given twice: as indices into `targets`,
    and as indices into the flattened logits.
    """
    affordable_width = _LOGITS_PER_SLICE[states.device.type] // max(len(states), 1)
    width = max(_MIN_SLICE_WIDTH, affordable_width) // 64 * 64
    slice_index = targets // width
    by_slice = slice_index.argsort(stable=True).split(
        slice_index.bincount(minlength=-(-len(weight) // width)).tolist()
    )
    for start, in_slice in zip(range(0, len(weight), width), by_slice, strict=True):
        vocab_slice = slice(start, start + width)
        logits = linear(states, weight[vocab_slice])
        logits = (logits if bias is None else logits + bias[vocab_slice]).float()
        if temperature != 1:
            logits /= temperature
        flat_index = state_index[in_slice] * logits.shape[1] + targets[in_slice] - start
        yield vocab_slice, logits, in_slice, flat_index
