"""The kernel of `paged_attention.py`. It is a file of its own as only GPU machines have Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def triton_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    table: Tensor,
    blocks: Tensor,
    scale: float,
    window: int,
    softcap: float,
    sinks: Tensor | None,
    block_size: int,
) -> Tensor:
    """Does what `reference_attention` does. No block has more than `block_size` queries."""
    query = query if query.stride(2) == 1 else query.contiguous()
    output = torch.empty(
        (*query.shape[:2], values.shape[2]), dtype=query.dtype, device=query.device
    )
    kv_heads, head_dim = keys.shape[1:]
    group = query.shape[1] // kv_heads
    padded_dim = max(16, triton.next_power_of_2(head_dim))
    # A tile must fit in shared memory, and a matrix product needs at least 16 rows.
    tile = max(16, min(64, 16384 // (padded_dim * query.element_size())))
    rows = max(16, min(tile, triton.next_power_of_2(block_size * group)))
    _attention[len(blocks), kv_heads, triton.cdiv(block_size * group, rows)](
        query,
        keys,
        values,
        table,
        blocks,
        query if sinks is None else sinks,
        output,
        query.stride(0),
        query.stride(1),
        scale,
        WINDOW=window,
        SOFTCAP=softcap,
        HAS_SINKS=sinks is not None,
        KV_HEADS=kv_heads,
        GROUP=group,
        KEY_DIM=head_dim,
        VALUE_DIM=values.shape[2],
        PADDED_KEY_DIM=padded_dim,
        PADDED_VALUE_DIM=max(16, triton.next_power_of_2(values.shape[2])),
        ROWS=rows,
        KEYS=tile,
    )
    return output


@triton.jit
def _attention(
    queries,
    keys,
    values,
    table,
    blocks,
    sinks,
    outputs,
    token_stride,
    head_stride,
    scale,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Runs an online softmax. A row is one query head of one token, and all share a KV head."""
    block, kv_head = blocks + 4 * tl.program_id(0), tl.program_id(1)
    start, first = tl.load(block), tl.load(block + 1)
    position, count = tl.load(block + 2).to(tl.int32), tl.load(block + 3).to(tl.int32)
    row = tl.program_id(2) * ROWS + tl.arange(0, ROWS)
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    key_dim, value_dim = (
        tl.arange(0, PADDED_KEY_DIM)[None, :],
        tl.arange(0, PADDED_VALUE_DIM)[None, :],
    )
    is_query = (token < count)[:, None]
    query_at = ((first + token) * token_stride + head * head_stride)[:, None] + key_dim
    query = tl.load(queries + query_at, mask=is_query & (key_dim < KEY_DIM), other=0.0)

    # The maximum starts finite, since a window can hide a whole tile from a row.
    maximum, sum_exp = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    if HAS_SINKS:
        maximum, sum_exp = tl.load(sinks + head).to(tl.float32), sum_exp + 1.0
    output = tl.zeros([ROWS, PADDED_VALUE_DIM], tl.float32)
    lowest, length = 0, position + count
    if WINDOW > 0:
        lowest = tl.maximum(position - WINDOW + 1, 0)
    for tile_start in range(lowest, length, KEYS):
        key_position = tile_start + tl.arange(0, KEYS)
        # Past its end a sequence repeats its last slot, so that no unwritten memory is read.
        slot = tl.load(table + start + tl.minimum(key_position, length - 1))
        entry = (slot.to(tl.int64) * KV_HEADS + kv_head)[:, None]
        key = tl.load(keys + entry * KEY_DIM + key_dim, mask=key_dim < KEY_DIM, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP
        distance = (position + token)[:, None] - key_position[None, :]
        is_seen = distance >= 0
        if WINDOW > 0:
            is_seen = is_seen & (distance < WINDOW)
        scores = tl.where(is_seen, scores, -float("inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_maximum[:, None]), tl.exp(maximum - new_maximum)
        value = tl.load(
            values + entry * VALUE_DIM + value_dim, mask=value_dim < VALUE_DIM, other=0.0
        )
        output = tl.dot(
            weights.to(value.dtype), value, output * decay[:, None], input_precision="ieee"
        )
        maximum, sum_exp = new_maximum, sum_exp * decay + tl.sum(weights, 1)

    output_at = (((first + token) * (KV_HEADS * GROUP) + head) * VALUE_DIM)[:, None] + value_dim
    output = (output / tl.maximum(sum_exp, 1e-30)[:, None]).to(query.dtype)
    tl.store(outputs + output_at, output, mask=is_query & (value_dim < VALUE_DIM))
