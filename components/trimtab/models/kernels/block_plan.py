"""Cuts a tree's new nodes into blocks of equal size, each with the keys that it needs."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice, pairwise
from statistics import median

import numpy as np
from numpy.typing import NDArray

from trimtab.models.prefix_tree import Branch

_BRANCHES_PER_BLOCK = 8
_BLOCKS_PER_PATH = 4
_MIN_LONG_BLOCK = 64
_QUERIES_PER_COPY = 4
"""About how many queries can attend to a key in the time that it takes to copy it."""

_Segment = tuple[NDArray[np.int64], int]
"""A path from the root, and the number of nodes at its end that are queries."""


def plan_blocks(branches: Sequence[Branch]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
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
