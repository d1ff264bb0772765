"""Tree attention on PyTorch's SDPA, which is tuned for CPUs and runs on any device.

The new nodes are cut into blocks of equal size. Each block gathers only the keys of its own nodes
and their ancestors, and a dense mask selects among those. Time and memory therefore grow with the
number of nodes times the depth, and not with the square of the number of nodes. On a CPU, a layer
with plain softmax attention takes `split_attention`, which uses blocks only for short branches.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from trimtab.models.kernels.block_plan import plan_blocks
from trimtab.models.kernels.split_attention import split_attention
from trimtab.models.kernels.split_plan import Part, plan_parts
from trimtab.models.prefix_tree import Branch


class BlockAttention:
    """Implements `TreeAttention`. It is the reference that other implementations must match."""

    def __init__(
        self, branches: Sequence[Branch], dtype: torch.dtype, device: torch.device
    ) -> None:
        self._branches, self._dtype, self._device = branches, dtype, device
        self._depth = max(len(branch.path) for branch in branches)
        self._parts: list[Part] = []
        self._biases: dict[tuple[int | None, int], Tensor] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
    ) -> Tensor:
        """Lets each new node attend to itself and its ancestors. See `TreeAttention.attend`."""
        if options.get("position_bias") is not None:
            raise NotImplementedError("its attention uses position_bias")
        scale = options.get("scaling") or query.shape[2] ** -0.5
        window, softcap, sinks = map(options.get, ("sliding_window", "softcap", "s_aux"))
        is_plain = softcap is None and sinks is None and (window is None or window >= self._depth)
        if not (is_plain and query.is_cpu and value.shape == key.shape):
            return self._attend_in_blocks(query, key, value, scale, window, softcap, sinks)
        self._parts = self._parts or plan_parts(self._branches, query, key)
        return split_attention(query, key, value, self._parts, scale)

    @cached_property
    def _blocks(self) -> tuple[Tensor, Tensor]:
        key_nodes, allowed = map(torch.from_numpy, plan_blocks(self._branches))
        return key_nodes.to(self._device).flatten(), allowed.to(self._device)

    def _attend_in_blocks(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        key_nodes, allowed = self._blocks
        nodes, heads, _ = query.shape
        blocks, size, _ = allowed.shape

        def gather(states: Tensor) -> Tensor:
            selected = states.index_select(0, key_nodes)
            return selected.view(blocks, -1, *states.shape[1:]).transpose(1, 2)

        # Query heads that share a KV head become extra queries of that head, so keys are read once.
        repeats = heads // key.shape[1]
        queries = query.unflatten(1, (-1, repeats)).transpose(1, 2)
        queries = pad(queries, (0, 0, 0, 0, 0, 0, 0, blocks * size - nodes))
        output = _masked_attention(
            queries.reshape(blocks, size * repeats, *queries.shape[2:]).transpose(1, 2),
            gather(key),
            gather(value),
            self._bias(window, repeats),
            scale,
            softcap,
            None if sinks is None else sinks.view(-1, repeats).repeat(1, size),
        )
        by_node: Tensor = output.unflatten(2, (size, repeats)).permute(0, 2, 1, 3, 4)
        return by_node.reshape(blocks * size, heads, -1)[:nodes]

    def _bias(self, window: int | None, repeats: int) -> Tensor:
        """Returns the additive mask, [blocks, 1, block size * repeats, keys]."""
        if (window, repeats) not in self._biases:
            _, allowed = self._blocks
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
