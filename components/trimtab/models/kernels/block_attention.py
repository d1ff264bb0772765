"""Tree attention on PyTorch's SDPA, which is tuned for CPUs and runs on any device.

The new nodes are cut into blocks of equal size. Each block gathers only the keys of its own nodes
and their ancestors, and a dense mask selects among those. Time and memory therefore grow with the
number of nodes times the depth, and not with the square of the number of nodes.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, pairwise
from statistics import median
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from trimtab.models.prefix_tree import Branch

_BRANCHES_PER_BLOCK = 8
_BLOCKS_PER_PATH = 4
_MIN_LONG_BLOCK = 64
_QUERIES_PER_COPY = 4
"""About how many queries can attend to a key in the time that it takes to copy it."""

_Segment = tuple[NDArray[np.int64], int]
"""A path from the root, and the number of nodes at its end that are queries."""


class BlockAttention:
    """Implements `TreeAttention`. It is the reference that other implementations must match."""

    def __init__(
        self, branches: Sequence[Branch], dtype: torch.dtype, device: torch.device
    ) -> None:
        key_nodes, allowed = _plan_blocks(branches)
        self._dtype = dtype
        self._key_nodes = torch.from_numpy(key_nodes).to(device).flatten()
        self._allowed = torch.from_numpy(allowed).to(device)
        self._biases: dict[tuple[int | None, int], Tensor] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
    ) -> Tensor:
        """Attends with the blocks as the batch dimension. See `TreeAttention.attend`."""
        if options.get("position_bias") is not None:
            raise NotImplementedError("its attention uses position_bias")
        nodes, heads, head_dim = query.shape
        blocks, size, _ = self._allowed.shape

        def gather(states: Tensor) -> Tensor:
            selected = states.index_select(0, self._key_nodes)
            return selected.view(blocks, -1, *states.shape[1:]).transpose(1, 2)

        # Query heads that share a KV head become extra queries of that head, so keys are read once.
        repeats = heads // key.shape[1]
        queries = query.unflatten(1, (-1, repeats)).transpose(1, 2)
        queries = pad(queries, (0, 0, 0, 0, 0, 0, 0, blocks * size - nodes))
        sinks = options.get("s_aux")
        output = _masked_attention(
            queries.reshape(blocks, size * repeats, *queries.shape[2:]).transpose(1, 2),
            gather(key),
            gather(value),
            self._bias(options.get("sliding_window"), repeats),
            options.get("scaling") or head_dim**-0.5,
            options.get("softcap"),
            None if sinks is None else sinks.view(-1, repeats).repeat(1, size),
        )
        by_node: Tensor = output.unflatten(2, (size, repeats)).permute(0, 2, 1, 3, 4)
        return by_node.reshape(blocks * size, heads, -1)[:nodes]

    def _bias(self, window: int | None, repeats: int) -> Tensor:
        """Returns the additive mask, [blocks, 1, block size * repeats, keys]."""
        if (window, repeats) not in self._biases:
            allowed = self._allowed
            if window is not None:
                # A query's keys are in the order of their positions, so it keeps the last ones.
                counts = allowed.cumsum(dim=2, dtype=torch.int32)
                allowed = allowed & (counts > counts[:, :, -1:] - window)
            bias = torch.zeros_like(allowed, dtype=self._dtype).masked_fill_(~allowed, -torch.inf)
            self._biases[window, repeats] = bias.repeat_interleave(repeats, dim=1)[:, None]
        return self._biases[window, repeats]


def _masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor,
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Is SDPA with soft-capping, and with `sinks` of shape [heads, queries]."""
    if softcap is None and sinks is None:
        return scaled_dot_product_attention(query, key, value, attn_mask=bias, scale=scale)
    scores = (query @ key.mT).float() * scale
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    scores = scores + bias
    output = scores.softmax(dim=-1).to(value.dtype) @ value
    if sinks is None:
        return output
    return output * (scores.logsumexp(dim=-1) - sinks).sigmoid().to(value.dtype)[..., None]


def _plan_blocks(branches: Sequence[Branch]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """Returns each block's key nodes, [blocks, keys], and its mask, [blocks, block size, keys]."""
    size = _block_size(branches)
    blocks = list(_split_into_blocks(branches, size))
    keys = [_union([path for path, _ in block]) for block in blocks]
    key_nodes = np.zeros((len(blocks), max(map(len, keys))), dtype=np.int64)
    allowed = np.zeros((len(blocks), size, key_nodes.shape[1]), dtype=np.bool_)
    for index, block in enumerate(blocks):
        key_nodes[index, : len(keys[index])] = keys[index]
        row = 0
        for path, queries in block:
            causal = np.tri(queries, len(path), len(path) - queries, dtype=np.bool_)
            allowed[index, row : row + queries][:, keys[index].searchsorted(path)] = causal
            row += queries
        allowed[index, row:, 0] = True  # A padding query needs one key, or its softmax is NaN.
    return key_nodes, allowed


def _union(paths: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    # Each path is already sorted, which a stable sort exploits and `np.unique` does not.
    merged = np.sort(np.concatenate(paths), kind="stable")
    return merged[np.diff(merged, prepend=-1) > 0]


def _block_size(branches: Sequence[Branch]) -> int:
    """Larger blocks copy shared keys less often, and smaller ones compute fewer masked scores."""
    nodes = sum(len(branch.tokens) for branch in branches)
    per_block, depth = _BRANCHES_PER_BLOCK, max(len(branch.path) for branch in branches)
    if 1 < len(branches) > nodes / _BRANCHES_PER_BLOCK:  # Many short branches mean decoding.
        neighbours = islice(pairwise(branch.path for branch in branches), 4)
        ratio = median(_shared_to_unshared(first, second) for first, second in neighbours)
        per_block = max(1, min(per_block, round(math.sqrt(_QUERIES_PER_COPY * ratio))))
    long_block = max(depth // _BLOCKS_PER_PATH, _MIN_LONG_BLOCK)
    return min(nodes, per_block * nodes // len(branches), long_block)


def _shared_to_unshared(first: NDArray[np.int64], second: NDArray[np.int64]) -> float:
    shared = int((first[: len(second)] == second[: len(first)]).sum())
    return shared / (len(second) - shared)


def _split_into_blocks(branches: Sequence[Branch], size: int) -> Iterator[list[_Segment]]:
    block: list[_Segment] = []
    room = size
    for branch in branches:
        end = branch.start
        while end < len(branch.path):
            queries = min(room, len(branch.path) - end)
            end, room = end + queries, room - queries
            block.append((branch.path[:end], queries))
            if not room:
                yield block
                block, room = [], size
    if block:
        yield block
