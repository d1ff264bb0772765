"""Attention for sampling, which reads keys and values in place from a pool of slots.

A slot holds one token's keys and values. A sequence is a list of slots, so sequences share a prefix
by listing the same ones. One kernel serves both prefill and decoding.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trimtab.models.inputs import Inputs
from trimtab.models.kernels.tree_attention import TreePass, run_nodes

PREFILL_QUERIES = 32
"""The most queries in one block of a prefill."""


class KVPool:
    """Holds each layer's keys and values, both [slots, kv_heads, head_dim]."""

    def __init__(self) -> None:
        self.slots = 0
        self._layers: list[list[Tensor]] = []

    def layer(self, index: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """Returns a layer's two tensors. The first call makes them, shaped like these."""
        if index == len(self._layers):
            self._layers.append([x.new_empty((self.slots, *x.shape[1:])) for x in (key, value)])
        return self._layers[index]

    def grow(self, slots: int) -> None:
        """Makes room for this many slots. It moves one tensor at a time, to need little more."""
        for tensors in self._layers:
            for index, old in enumerate(tensors):
                tensors[index] = old.new_empty((slots, *old.shape[1:]))
                tensors[index][: len(old)] = old
        self.slots = slots


@dataclass(frozen=True)
class PagedBatch:
    """Describes the new tokens of one pass. A block is a run of them from one sequence."""

    pool: KVPool
    table: Tensor
    """The slots of all sequences, one after another, as int32."""
    blocks: Tensor
    """For each block, [blocks, 4]: where its sequence starts in `table`, the index of its first
    query, that query's position in the sequence, and the number of queries."""
    slots: Tensor
    """The slot of each new token, [tokens]."""
    block_size: int
    """The most queries in a block, which is 1 in decoding."""


def run_paged(model: PreTrainedModel, inputs: Inputs, batch: PagedBatch, compile: bool) -> Tensor:
    """Runs the model's body on new tokens, and stores their keys and values in the pool.

    Args:
        model: A model whose attention implementation is `TREE_ATTENTION`.
        inputs: The new tokens, as one row.
        batch: Their slots and their sequences.
        compile: Whether the layers run compiled.

    Returns:
        The last hidden states, [tokens, hidden].
    """
    _current.batch, _current.layer = batch, 0
    try:
        return run_nodes(model, inputs, TreePass(_PagedAttention(), compile=compile))
    finally:
        del _current.batch


_current = threading.local()
"""The pass that is running. If a compiled layer could see its pool, each would compile anew."""


class _PagedAttention:
    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
    ) -> Tensor:
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        window, softcap = options.get("sliding_window") or 0, options.get("softcap") or 0.0
        output: Tensor = _store_and_attend(
            query, key, value, scale, window, softcap, options.get("s_aux")
        )
        return output


@torch.library.custom_op("trimtab::paged_attention", mutates_args=())
def _store_and_attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    batch: PagedBatch = _current.batch
    keys, values = batch.pool.layer(_current.layer, key, value)
    _current.layer += 1
    keys.index_copy_(0, batch.slots, key)
    values.index_copy_(0, batch.slots, value)
    arguments = query, keys, values, batch.table, batch.blocks, scale, window, softcap, sinks
    if not query.is_cuda:
        return reference_attention(*arguments)
    from trimtab.models.kernels.paged_attention_triton import triton_attention

    return triton_attention(*arguments, batch.block_size)


@_store_and_attend.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty((*query.shape[:2], value.shape[2]))


def reference_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    blocks: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """Computes in plain PyTorch what the Triton kernel must match.

    Args:
        query: The queries, [tokens, heads, head_dim].
        keys: A layer's pool of keys, [slots, kv_heads, head_dim].
        values: Its pool of values, [slots, kv_heads, value_dim].
        table: See `PagedBatch`.
        blocks: See `PagedBatch`.
        scale: Multiplies the scores.
        window: The sliding window, or 0 for none.
        softcap: The soft cap on the scores, or 0 for none.
        sinks: The logits of the attention sinks, [heads].

    Returns:
        The attention output, [tokens, heads, value_dim].
    """
    output = query.new_empty((*query.shape[:2], values.shape[2]))
    repeats = query.shape[1] // keys.shape[1]
    for start, first, position, count in blocks.tolist():
        slots = table[start : start + position + count].long()
        key, value = (each[slots].repeat_interleave(repeats, 1).float() for each in (keys, values))
        scores = scale * torch.einsum("qhd,khd->qhk", query[first : first + count].float(), key)
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        positions = torch.arange(len(slots), device=query.device)
        distance = positions[position:, None, None] - positions
        scores.masked_fill_((distance < 0) | (distance >= (window or len(slots))), -torch.inf)
        weights = scores.softmax(dim=-1)
        if sinks is not None:
            weights *= (scores.logsumexp(dim=-1) - sinks).sigmoid()[..., None]
        output[first : first + count] = torch.einsum("qhk,khd->qhd", weights, value)
    return output
