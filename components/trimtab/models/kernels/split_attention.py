"""Computes attention on a CPU in parts, and merges the parts' outputs by their log-sum-exp.

SDPA does not return the log-sum-exp, so this calls the operators behind it. Given the merged output
and log-sum-exp, the backward operator returns exactly one part's share of each gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trimtab.models.kernels.split_plan import Part

_flash = torch._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


def split_attention(
    query: Tensor, key: Tensor, value: Tensor, parts: Sequence[Part], scale: float
) -> Tensor:
    """Returns the attention output, shaped like `query`, with gradients.

    Args:
        query: The queries, [new nodes, heads, head_dim].
        key: The keys, [nodes, kv_heads, head_dim].
        value: The values, shaped like `key`.
        parts: The result of `plan_parts`.
        scale: Multiplies the scores.
    """
    apply: Callable[..., Tensor] = _SplitAttention.apply
    return apply(query.contiguous(), key, value, parts, scale)


class _SplitAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, parts: Sequence[Part], scale: float
    ) -> Tensor:
        own = [_attend(query, key, value, part, scale) for part in parts if part.has_own_keys]
        output, lse = own[0] if len(own) == 1 else map(torch.cat, zip(*own, strict=True))
        output = output.to(lse.dtype)  # Merging in bf16 would round once for each part.
        for part in parts[len(own) :]:
            part_output, part_lse = _attend(query, key, value, part, scale)
            lse_so_far = lse[part.rows]
            output[part.rows].lerp_(
                part_output.to(lse.dtype), (part_lse - lse_so_far).sigmoid_()[..., None]
            )
            torch.logaddexp(lse_so_far, part_lse, out=lse_so_far)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, lse)
        ctx.parts, ctx.scale = parts, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse = ctx.saved_tensors
        grad_output = grad_output.contiguous()
        grad_query, *grads = (torch.zeros_like(x, dtype=lse.dtype) for x in (query, key, value))
        # The operator's threads divide the KV heads among them, so each query head gets its own.
        repeats = query.shape[1] // key.shape[1]
        if repeats > 1:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        for part in ctx.parts:
            part_grad_query, *part_grads = _flash_backward(
                *(_to_blocks(each, part) for each in (grad_output, query)),
                *(_gather(each, part) for each in (key, value)),
                *(_to_blocks(each, part) for each in (output, lse)),
                dropout_p=0.0,
                is_causal=part.is_causal,
                attn_mask=part.bias,
                scale=ctx.scale,
            )
            grad_query[part.rows].add_(_from_blocks(part_grad_query, part))
            for grad, part_grad in zip(grads, part_grads, strict=True):
                by_node = part_grad.transpose(1, 2).flatten(0, 1).to(grad.dtype)
                summed = by_node.unflatten(1, (-1, repeats)).sum(2) if repeats > 1 else by_node
                grad.index_add_(0, part.key_nodes.flatten(), summed)
        return *(grad.to(query.dtype) for grad in (grad_query, *grads)), None, None


def _attend(
    query: Tensor, key: Tensor, value: Tensor, part: Part, scale: float
) -> tuple[Tensor, Tensor]:
    """Returns a part's output, [rows, heads, head_dim], and its log-sum-exp, [rows, heads]."""
    keys, values = _gather(key, part), _gather(value, part)
    if part.bias is not None and part.bias.shape[2] == 1:
        # The heads that share a KV head become its queries, so that its keys are read once.
        queries = query[part.rows].unflatten(1, (key.shape[1], -1))
        output, lse = _flash(queries, keys, values, attn_mask=part.bias, scale=scale)
        return output.flatten(1, 2), lse.flatten(1, 2)
    output, lse = _flash(
        _to_blocks(query, part), keys, values, 0.0, part.is_causal, attn_mask=part.bias, scale=scale
    )
    return _from_blocks(output, part), _from_blocks(lse, part)


def _gather(states: Tensor, part: Part) -> Tensor:
    """Maps [nodes, heads, head_dim] to [blocks, heads, keys, head_dim]."""
    selected = states.index_select(0, part.key_nodes.view(-1))
    return selected.view(*part.key_nodes.shape, *states.shape[1:]).transpose(1, 2)


def _to_blocks(states: Tensor, part: Part) -> Tensor:
    """Maps the part's rows of [new nodes, heads, ...] to [blocks, heads, block size, ...]."""
    rows, blocks = states[part.rows], len(part.key_nodes)
    if part.bias is not None and (padding := blocks * part.bias.shape[2] - len(rows)):
        rows = torch.cat([rows, rows.new_zeros(padding, *rows.shape[1:])])
    return rows.view(blocks, -1, *rows.shape[1:]).transpose(1, 2)


def _from_blocks(states: Tensor, part: Part) -> Tensor:
    return states.transpose(1, 2).flatten(0, 1)[: part.rows.stop - part.rows.start]
