"""The output layer and its softmax, a slice of the vocabulary at a time.

No more than one slice's logits ever exist, and the backward pass computes them again. So memory
does not grow with the vocabulary, and the work on each slice stays in the processor's cache.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from trimtab.models.kernels.onednn_linear import linear

_LOGITS_PER_SLICE = {"cpu": 1 << 20, "cuda": 1 << 26}
_MIN_WORDS = 512


def chunked_logprobs(
    head: torch.nn.Module, states: Tensor, which: Tensor, targets: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    """The log-probability of each target, and the entropy, after the state in row `which`."""
    apply: Callable[..., tuple[Tensor, Tensor]] = _SlicedHead.apply
    logp, entropy = apply(states, head.weight, head.bias, which, targets, temperature)
    # Unlike plain indexing, index_select sums repeated indices' gradients in a fixed order.
    return logp, entropy.index_select(0, which)


class _SlicedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        which: Tensor,
        targets: Tensor,
        temperature: float,
    ) -> tuple[Tensor, Tensor]:
        picked, sums = states.new_zeros(len(targets), dtype=torch.float32), []
        for _, logits, own, places in _slices(states, weight, bias, which, targets, temperature):
            picked[own] = logits.flatten()[places]
            peak = logits.amax(dim=1)
            odds = logits.sub_(peak[:, None]).exp()
            sums.append(torch.stack([peak, odds.sum(dim=1), odds.mul_(logits).sum(dim=1)]))
        peaks, masses, moments = torch.stack(sums, dim=1)
        peak = peaks.amax(dim=0)
        scale = (below := peaks - peak).exp()
        mass = (scale * masses).sum(dim=0)
        entropy = mass.log() - (scale * (moments + below * masses)).sum(dim=0) / mass
        normaliser = peak + mass.log()
        ctx.save_for_backward(states, weight, bias, which, targets, normaliser, entropy)
        ctx.temperature = temperature
        return (picked - peak[which]) - mass.log()[which], entropy

    @staticmethod
    def backward(ctx: Any, grad_logp: Tensor, grad_entropy: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, bias, which, targets, normaliser, entropy = ctx.saved_tensors
        grad_logp, grad_entropy = grad_logp / ctx.temperature, grad_entropy / ctx.temperature
        # A logit's gradient is p (constant + slope log p), plus grad_logp where it is a target.
        slope = -grad_entropy[:, None]
        constant = (grad_entropy * entropy).index_add(0, which, grad_logp).neg()[:, None]
        grad_states = torch.zeros_like(states, dtype=torch.float32)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        for words, logits, own, places in _slices(
            states, weight, bias, which, targets, ctx.temperature
        ):
            logits.sub_(normaliser[:, None])
            grad_logits = torch.addcmul(constant, slope, logits).mul_(logits.exp_())
            grad_logits.view(-1).index_add_(0, places, grad_logp[own])
            grad_logits = grad_logits.to(states.dtype)
            grad_states += linear(grad_logits, weight[words].T)
            if grad_weight is not None:
                torch.mm(grad_logits.T, states, out=grad_weight[words])
            if grad_bias is not None:
                grad_bias[words] = grad_logits.sum(dim=0)
        return grad_states.to(states.dtype), grad_weight, grad_bias, None, None, None


def _slices(
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    which: Tensor,
    targets: Tensor,
    temperature: float,
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """Each one's words, its logits, the targets that are in it, and their flat places there."""
    width = max(_MIN_WORDS, _LOGITS_PER_SLICE[states.device.type] // max(len(states), 1)) // 64 * 64
    homes = targets // width
    by_slice = homes.argsort(stable=True).split(
        homes.bincount(minlength=-(-len(weight) // width)).tolist()
    )
    for start, own in zip(range(0, len(weight), width), by_slice, strict=True):
        words = slice(start, start + width)
        logits = linear(states, weight[words])
        logits = (logits if bias is None else logits + bias[words]).float()
        if temperature != 1:
            logits /= temperature
        yield words, logits, own, which[own] * logits.shape[1] + targets[own] - start
