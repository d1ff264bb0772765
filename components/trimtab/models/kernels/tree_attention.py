"""Runs a stock transformers model over a prefix tree.

The tree's nodes go through the model as one sequence, with their true positions. Only attention
needs to know the shape: it takes the nodes in blocks, and gives each block the keys of its own
ancestors. Time and memory so grow with nodes times depth, never with the square of the tree.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, pairwise
from statistics import median
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from trimtab.models.prefix_tree import Branch

TREE_ATTENTION = "trimtab_tree"
_BRANCHES_PER_BLOCK = 8
_BLOCKS_PER_PATH = 4
_MIN_LONG_BLOCK = 64
_QUERIES_PER_COPY = 4
"""About how many queries can look at a key in the time that it takes to copy it."""
_UNSUPPORTED = ("sliding_window", "softcap", "s_aux", "position_bias")

_Piece = tuple[NDArray[np.int64], int]
"""A path, and how many nodes at its end are queries."""


class NodeStore(Protocol):
    def extend(self, name: object, values: Tensor) -> Tensor:
        """Stores the new nodes' `values` under `name`, and returns those of all nodes."""


@dataclass(frozen=True)
class _Layout:
    visible: Tensor
    """[blocks, keys]: the nodes that each block may look at."""
    store: NodeStore | None
    masks: dict[int, Tensor] = field(default_factory=dict)
    """The mask with each query repeated so often, which all layers share."""


def run_tree(
    model: PreTrainedModel, branches: Sequence[Branch], store: NodeStore | None = None
) -> Tensor:
    """The final hidden states of the branches' nodes. `store` holds any nodes run before."""
    device = model.device
    tokens = [token for branch in branches for token in branch.tokens]
    positions = np.concatenate([np.arange(branch.start, len(branch.path)) for branch in branches])
    visible, allowed = _plan(branches, len(tokens))
    bias = torch.zeros(allowed.shape, dtype=model.dtype, device=device)
    bias.masked_fill_(~torch.from_numpy(allowed).to(device), -torch.inf)
    hidden: Tensor = model.base_model(
        input_ids=torch.tensor([tokens], device=device),
        position_ids=torch.from_numpy(positions).to(device)[None],
        attention_mask=bias[:, None],  # transformers hands a 4D mask on untouched.
        use_cache=False,
        tree_layout=_Layout(torch.from_numpy(visible).to(device), store),
    ).last_hidden_state
    return hidden[0]


def _plan(branches: Sequence[Branch], nodes: int) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The nodes visible to each block, and which query sees which: [blocks, size, keys]."""
    size = _block_size(branches, nodes)
    blocks = list(_cut(branches, size))
    keys = [_union([path for path, _ in block]) for block in blocks]
    visible = np.zeros((len(blocks), max(map(len, keys))), dtype=np.int64)
    allowed = np.zeros((len(blocks), size, visible.shape[1]), dtype=np.bool_)
    for index, block in enumerate(blocks):
        visible[index, : len(keys[index])] = keys[index]
        row = 0
        for path, queries in block:
            causal = np.tri(queries, len(path), len(path) - queries, dtype=np.bool_)
            allowed[index, row : row + queries][:, keys[index].searchsorted(path)] = causal
            row += queries
        allowed[index, row:, 0] = True  # Padding must see something, or its softmax is NaN.
    return visible, allowed


def _union(paths: list[NDArray[np.int64]]) -> NDArray[np.int64]:
    """Each path is sorted already, which a stable sort makes use of and `np.unique` does not."""
    merged = np.sort(np.concatenate(paths), kind="stable")
    return merged[np.diff(merged, prepend=-1) > 0]


def _block_size(branches: Sequence[Branch], nodes: int) -> int:
    """Larger blocks copy shared keys less often; smaller ones waste less on others' keys."""
    together, depth = _BRANCHES_PER_BLOCK, max(len(branch.path) for branch in branches)
    if 1 < len(branches) > nodes / _BRANCHES_PER_BLOCK:  # Replies are being decoded.
        neighbours = islice(pairwise(branch.path for branch in branches), 4)
        ratio = median(_shared_to_own(one, other) for one, other in neighbours)
        together = max(1, min(together, round(math.sqrt(_QUERIES_PER_COPY * ratio))))
    long_block = max(depth // _BLOCKS_PER_PATH, _MIN_LONG_BLOCK)
    return min(nodes, together * nodes // len(branches), long_block)


def _shared_to_own(one: NDArray[np.int64], other: NDArray[np.int64]) -> float:
    shared = int((one[: len(other)] == other[: len(one)]).sum())
    return shared / (len(other) - shared)


def _cut(branches: Sequence[Branch], size: int) -> Iterator[list[_Piece]]:
    block: list[_Piece] = []
    room = size
    for branch in branches:
        done = branch.start
        while done < len(branch.path):
            queries = min(room, len(branch.path) - done)
            done, room = done + queries, room - queries
            block.append((branch.path[:done], queries))
            if not room:
                yield block
                block, room = [], size
    if block:
        yield block


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    tree_layout: _Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, nodes, width] to [1, nodes, heads, width], as transformers expects."""
    if tree_layout is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    for option in _UNSUPPORTED:
        if options.get(option) is not None:
            raise NotImplementedError(f"its attention uses {option}")
    _, heads, nodes, _ = query.shape
    blocks, _, size, _ = attention_mask.shape
    sharing = heads // key.shape[1]

    def gather(name: str, states: Tensor) -> Tensor:
        states = states[0].transpose(0, 1)
        if tree_layout.store is not None:
            states = tree_layout.store.extend((name, module.layer_idx), states)
        picked = states.index_select(0, tree_layout.visible.flatten())
        return picked.view(blocks, -1, *states.shape[1:]).transpose(1, 2)

    # Heads that share their keys become further queries of one head, so that keys are read once.
    if sharing not in tree_layout.masks:
        tree_layout.masks[sharing] = attention_mask.repeat_interleave(sharing, dim=2)
    queries = query[0].unflatten(0, (-1, sharing)).permute(2, 1, 0, 3)
    queries = pad(queries, (0, 0, 0, 0, 0, 0, 0, blocks * size - nodes))
    attended = scaled_dot_product_attention(
        queries.reshape(blocks, size * sharing, *queries.shape[2:]).transpose(1, 2),
        gather("key", key),
        gather("value", value),
        attn_mask=tree_layout.masks[sharing],
        scale=options.get("scaling"),
    )
    by_node = attended.unflatten(2, (size, sharing)).permute(0, 2, 1, 3, 4)
    return by_node.reshape(1, blocks * size, heads, -1)[:, :nodes], None


AttentionInterface.register(TREE_ATTENTION, _attend)

AttentionMaskInterface.register(TREE_ATTENTION, sdpa_mask)
