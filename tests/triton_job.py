"""Prints the Triton kernel's largest errors. It runs where Triton is installed."""

import json
from itertools import product

import torch

from trimtab.models.kernels.paged_attention import reference_attention
from trimtab.models.kernels.paged_attention_triton import triton_attention

torch.manual_seed(0)
torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
PREFILL, DECODE = [[0, 0, 0, 32], [0, 32, 32, 5], [40, 37, 140, 3]], [[0, 0, 0, 1], [9, 1, 150, 1]]
errors = []
for blocks, (window, softcap, has_sinks, group, key_dim, value_dim) in product(
    (PREFILL, DECODE),
    [
        (0, 0.0, False, 1, 32, 32),
        (7, 0.0, True, 3, 24, 24),
        (70, 1.5, False, 2, 48, 8),
        (0, 2.0, True, 20, 16, 16),
    ],
):
    table = torch.randperm(300)[:200].int()
    keys, values = (torch.full((300, 2, dim), torch.nan) for dim in (key_dim, value_dim))
    for pool in (keys, values):
        pool[table[:183].long()] = torch.randn(183, *pool.shape[1:])
    query = torch.randn(2 * group, sum(block[3] for block in blocks), key_dim).transpose(0, 1)
    sinks = torch.randn(2 * group) if has_sinks else None
    arguments = query, keys, values, table, torch.tensor(blocks), 0.3, window, softcap, sinks
    found = triton_attention(*arguments, max(block[3] for block in blocks))
    errors.append((found - reference_attention(*arguments)).abs().nan_to_num(1).max().item())
print(json.dumps(errors))
