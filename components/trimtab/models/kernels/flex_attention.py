"""Tree attention as one FlexAttention kernel, with no dense mask and no copies of keys.

Number the nodes depth first, and let `end[k]` be one past the last node under `k`. Then `k` is `q`
or an ancestor of it exactly when `k <= q < end[k]`. The kernel skips the blocks of queries and keys
in which that never holds, and evaluates it only in those where it does not always hold.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from trimtab.models.devices import to_device
from trimtab.models.kernels.compilation import compiled
from trimtab.models.kernels.tree_attention import positions_of
from trimtab.models.prefix_tree import Branch

BLOCK_SIZE = 128


def pad_to_blocks(branches: Sequence[Branch]) -> list[Branch]:
    """Appends a separate chain of nodes, so that a whole tree fills two or more blocks exactly."""
    nodes = int(branches[-1].path[-1]) + 1
    size = max(2, -(-nodes // BLOCK_SIZE)) * BLOCK_SIZE  # A single block would compile again.
    padding = Branch(np.arange(nodes, size), [0] * (size - nodes))
    return [*branches, padding] if padding.tokens else [*branches]


class FlexTreeAttention:
    """Implements `TreeAttention` for a whole tree, without a cache."""

    def __init__(
        self,
        branches: Sequence[Branch],
        dtype: torch.dtype,
        device: torch.device,
        window: int | None = None,
    ) -> None:
        """Builds the block masks.

        Args:
            branches: The result of `pad_to_blocks`, for sequences that were added in sorted order.
            dtype: Is not needed.
            device: Where the masks go.
            window: The sliding window of the layers that have one.
        """
        self._full = tree_block_mask(branches, device)
        self._sliding = tree_block_mask(branches, device, window) if window else self._full

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
    ) -> Tensor:
        """See `TreeAttention.attend`."""
        mask = self._sliding if options.get("sliding_window") else self._full
        # Uncompiled FlexAttention builds every score, and only a CPU has nothing better.
        attend = (
            compiled(_attend) if query.is_cuda and not torch.compiler.is_compiling() else _attend
        )
        scale, softcap, sinks = options.get("scaling"), options.get("softcap"), options.get("s_aux")
        return attend(query, key, value, mask, scale, softcap, sinks)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: BlockMask,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    def cap(score: Tensor, *_: Tensor) -> Tensor:
        return (score / softcap).tanh() * softcap if softcap else score

    output: Tensor
    output, aux = flex_attention(
        query.transpose(0, 1)[None],
        key.transpose(0, 1)[None],
        value.transpose(0, 1)[None],
        score_mod=lambda score, batch, head, q, k: cap(score),
        block_mask=mask,
        scale=scale,
        enable_gqa=True,
        kernel_options=_KERNEL_OPTIONS,
        return_aux=AuxRequest(lse=sinks is not None),
    )
    if sinks is not None and aux.lse is not None:
        output = (output * (aux.lse - sinks[:, None]).sigmoid()[..., None]).to(output.dtype)
    return output.squeeze(0).transpose(0, 1)


_KERNEL_OPTIONS: Any = {"BACKEND": "TRITON", "IS_DIVISIBLE": True}
"""With dynamic shapes the compiler cannot know that there are no partial blocks to guard."""


def tree_block_mask(
    branches: Sequence[Branch], device: torch.device, window: int | None = None
) -> BlockMask:
    """Returns the mask of a tree whose nodes are numbered depth first and fill whole blocks."""
    positions = positions_of(branches)
    end = np.empty_like(positions)
    for branch in branches:
        end[branch.path] = branch.path[-1] + 1
    # These are [query blocks, key blocks]. `some` may hold blocks that turn out to be empty.
    blocks = np.arange(len(end) // BLOCK_SIZE)
    query, (lowest_end, highest_end) = blocks[:, None], _range_by_block(end)
    some = (blocks <= query) & (highest_end > query * BLOCK_SIZE)
    every = (blocks < query) & (lowest_end >= (query + 1) * BLOCK_SIZE)
    if window:
        lowest, highest = _range_by_block(positions)
        some &= lowest[:, None] - highest < window
        every &= highest[:, None] - lowest < window

    def upload(array: NDArray[Any]) -> Tensor:
        return to_device(array.astype(np.int32), device)

    ends, depths, limits = upload(end), upload(positions), upload(positions + (window or 0))

    def is_ancestor(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q < ends[k])

    def is_near_ancestor(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q < ends[k]) & (depths[q] < limits[k])

    def listed(table: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        chosen_first = np.argsort(~table, axis=1, kind="stable")
        return upload(table.sum(axis=1)[None, None]), upload(chosen_first[None, None])

    return BlockMask(
        (len(end), len(end)),
        *listed(some & ~every),
        *listed(every),
        *listed((some & ~every).T),
        *listed(every.T),
        BLOCK_SIZE=(BLOCK_SIZE, BLOCK_SIZE),
        mask_mod=is_near_ancestor if window else is_ancestor,
    )


def _range_by_block(values: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    by_block = values.reshape(-1, BLOCK_SIZE)
    return by_block.min(axis=1), by_block.max(axis=1)
