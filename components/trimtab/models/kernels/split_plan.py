"""Splits tree attention into parts that each suit one call of the CPU's flash attention.

A long branch attends to itself with a causal call, and to its ancestors with an unmasked one. A
long prefix gets one unmasked call for all branches under it. Short branches go into masked blocks.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trimtab.models.kernels.block_plan import plan_blocks
from trimtab.models.prefix_tree import Branch

_MIN_PRODUCTS = 1 << 20
"""The multiplications of queries by keys that outweigh the overhead of a call."""
_MIN_SHARED_KEYS = 64
"""The keys that outweigh the merging of one more output for each query."""
_GATHERED_BYTES = 1 << 20
"""The size of one call's keys for each thread, so that they stay in the processor's cache."""


class Part(NamedTuple):
    """Describes consecutive queries and some of the keys that they attend to."""

    rows: slice
    """The queries, as rows of the pass. They fill the blocks in order."""
    key_nodes: Tensor
    """The keys of each block, [blocks, keys]."""
    bias: Tensor | None = None
    """The additive mask, [blocks, 1, block size, keys]. Without one, there is a single block."""
    is_causal: bool = False

    @property
    def has_own_keys(self) -> bool:
        """Says whether the queries attend to themselves here, which each does in one part."""
        return self.is_causal or self.bias is not None


def plan_parts(branches: Sequence[Branch], query: Tensor, key: Tensor) -> list[Part]:
    """Returns parts that cover each pair of a query and one of its keys exactly once.

    The parts with the queries' own keys come first, in the order of their rows.

    Args:
        branches: The new nodes. A prefix is shared only among neighbours in this order.
        query: A layer's queries, [new nodes, heads, head_dim]. Only sizes and types are read.
        key: Its keys, [nodes, kv_heads, head_dim].
    """
    min_pairs = _MIN_PRODUCTS // query[0].numel()
    starts = [0, *accumulate(len(branch.tokens) for branch in branches)]
    ancestors, rests = _split_off_shared_prefixes(branches, starts, min_pairs)

    def is_long(index: int) -> bool:
        queries = len(rests[index].tokens)
        return queries > 1 and queries * len(rests[index].path) >= min_pairs

    own: list[Part] = []
    for are_long, group in groupby(range(len(rests)), is_long):
        indices = list(group)
        if not are_long:
            rows = slice(starts[indices[0]], starts[indices[-1] + 1])
            own += _masked_parts([rests[index] for index in indices], rows, key)
            continue
        for index in indices:
            rest, rows = rests[index], slice(starts[index], starts[index + 1])
            own.append(Part(rows, _one_block(rest.path[rest.start :]), is_causal=True))
            if rest.start:
                ancestors.append(Part(rows, _one_block(rest.path[: rest.start])))
    return own + ancestors


def _split_off_shared_prefixes(
    branches: Sequence[Branch], starts: list[int], min_pairs: int
) -> tuple[list[Part], list[Branch]]:
    """Returns a part for each long run of common ancestors, and the branches without those."""
    shared = [_shared_ancestors(*pair) for pair in pairwise(branches)]
    parts, covered = list[Part](), [0] * len(branches)
    for first, branch in enumerate(branches):
        while True:
            last, depth = first, covered[first]
            while last < len(shared) and shared[last] >= depth + _MIN_SHARED_KEYS:
                last += 1
            end = min(shared[first:last], default=depth)
            rows = slice(starts[first], starts[last + 1])
            if last == first or (rows.stop - rows.start) * (end - depth) < min_pairs:
                break
            parts.append(Part(rows, _one_block(branch.path[depth:end])))
            covered[first : last + 1] = [end] * (last + 1 - first)
    return parts, [
        Branch(branch.path[depth:], branch.tokens) if depth else branch
        for branch, depth in zip(branches, covered, strict=True)
    ]


def _shared_ancestors(one: Branch, other: Branch) -> int:
    length = min(one.start, other.start)
    if length < _MIN_SHARED_KEYS:
        return 0
    return int(np.count_nonzero(one.path[:length] == other.path[:length]))


def _masked_parts(branches: list[Branch], rows: slice, key: Tensor) -> Iterator[Part]:
    key_nodes, allowed = plan_blocks(branches)
    blocks, size, width = allowed.shape
    bias = torch.from_numpy(np.where(allowed, np.float32(0), np.float32(-np.inf))).to(key.dtype)
    widths = np.count_nonzero(allowed.any(axis=1), axis=1)
    calls = -(-blocks * width * key[0].nbytes // (_GATHERED_BYTES * torch.get_num_threads()))
    step = -(-blocks // calls)
    for first in range(0, blocks, step):
        last = first + step
        used = widths[first:last].max()
        yield Part(
            slice(rows.start + first * size, min(rows.start + last * size, rows.stop)),
            torch.from_numpy(key_nodes[first:last, :used]).contiguous(),
            bias[first:last, None, :, :used],
        )


def _one_block(nodes: NDArray[np.int64]) -> Tensor:
    return torch.from_numpy(nodes[None])
