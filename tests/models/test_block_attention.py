"""Block attention against one dense softmax over the whole tree."""

import random

import pytest
import torch

from trimtab.models.kernels import split_plan
from trimtab.models.kernels.block_attention import BlockAttention
from trimtab.models.prefix_tree import PrefixTree

HEADS, KV_HEADS, HEAD_DIM = 6, 2, 8
CPU = torch.device("cpu")
LAYERS = [
    {},
    {"sliding_window": 1},
    {"sliding_window": 19, "scaling": 0.5},
    {"softcap": 1.5, "scaling": 0.5},
    {"s_aux": True},
    {"sliding_window": 7, "softcap": 2.0, "s_aux": True},
]


def random_branches(seed):
    """Long chains that part at any depth, and then single nodes, as a decoding step adds."""
    rng, tree, rows = random.Random(seed), PrefixTree(), [tuple(range(90))]
    for _ in range(12):
        stem = rng.choice(rows)
        rows.append(
            (*stem[: rng.randint(0, len(stem))], *rng.choices(range(9), k=rng.randint(1, 40)))
        )
    for row in [*rows, *((*row, 100) for row in rows)]:
        tree.add(row)
    return tree.take_new()


def dense_attention(branches, query, key, value, options):
    paths = [b.path[: end + 1] for b in branches for end in range(b.start, len(b.path))]
    seen = torch.zeros(len(query), len(key), dtype=torch.bool)
    for row, path in enumerate(paths):
        seen[row, path[-options.get("sliding_window", len(path)) :]] = True
    key, value = (each.repeat_interleave(HEADS // KV_HEADS, dim=1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * options.get("scaling", HEAD_DIM**-0.5)
    if cap := options.get("softcap"):
        scores = cap * (scores / cap).tanh()
    sinks = options.get("s_aux", torch.full([HEADS], -torch.inf))
    columns = scores.masked_fill(~seen, -torch.inf), sinks.view(-1, 1, 1).expand(-1, len(query), 1)
    return torch.einsum("hqk,khd->qhd", torch.cat(columns, dim=2).softmax(2)[..., :-1], value)


@pytest.mark.parametrize("value_dim", [HEAD_DIM, 4])
@pytest.mark.parametrize("cached_branches", [0, 5, -13])
@pytest.mark.parametrize("seed", range(3))
def test_outputs_and_gradients_match_dense_attention(seed, cached_branches, value_dim):
    torch.manual_seed(seed)
    branches = random_branches(seed)[cached_branches:]
    rows = branches[-1].path[-1] + 1 + (3 if cached_branches else 0)  # A cache has unused rows.
    query = torch.randn(sum(len(b.tokens) for b in branches), HEADS, HEAD_DIM, requires_grad=True)
    key = torch.randn(rows, KV_HEADS, HEAD_DIM, requires_grad=True)
    value = torch.randn(rows, KV_HEADS, value_dim, requires_grad=True)
    sinks = torch.randn(HEADS, requires_grad=True)
    attention = BlockAttention(branches, torch.float32, CPU)

    def with_gradients(output):
        inputs = query, key, value, sinks
        return output, torch.autograd.grad(output.sin().sum(), inputs, materialize_grads=True)

    for layer in LAYERS:  # One plan serves layers with different options.
        options = layer | {"s_aux": sinks} if "s_aux" in layer else layer
        expected = with_gradients(dense_attention(branches, query, key, value, options))
        found = with_gradients(attention.attend(query, key, value, options))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
        with torch.inference_mode():
            inferred = attention.attend(query, key, value, options)
        torch.testing.assert_close(inferred, expected[0], atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("cached_branches", [0, 5, -13])
@pytest.mark.parametrize("seed", range(8))
def test_any_split_into_parts_matches_dense_attention(
    seed, cached_branches, dtype, tolerance, monkeypatch
):
    rng, generator = random.Random(seed), torch.manual_seed(seed)
    monkeypatch.setattr(split_plan, "_MIN_PRODUCTS", HEADS * HEAD_DIM * [1, 20, 300, 900][seed % 4])
    monkeypatch.setattr(split_plan, "_MIN_SHARED_KEYS", rng.choice([1, 4, 16]))
    monkeypatch.setattr(split_plan, "_GATHERED_BYTES", rng.choice([1, 10_000]))
    branches = random_branches(seed)[cached_branches:]
    nodes, new_nodes = branches[-1].path[-1] + 1, sum(len(b.tokens) for b in branches)
    inputs = [
        torch.randn(*shape, HEAD_DIM, generator=generator).requires_grad_()
        for shape in ((new_nodes, HEADS), (nodes, KV_HEADS), (nodes, KV_HEADS))
    ]

    def with_gradients(output):
        return output.float(), torch.autograd.grad(output.sin().sum(), inputs)

    attention = BlockAttention(branches, dtype, CPU)
    found = with_gradients(attention.attend(*(each.to(dtype) for each in inputs), {}))
    expected = with_gradients(dense_attention(branches, *inputs, {}))
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


def test_a_decoding_step_reads_a_long_shared_prompt_once():
    tree, prompt = PrefixTree(), tuple(range(3000))
    tree.add(prompt)
    tree.take_new()
    for token in range(16):
        tree.add((*prompt, token))
    states = torch.empty(16, 8, 64)
    parts = split_plan.plan_parts(tree.take_new(), states, states)
    assert sum(part.key_nodes.numel() for part in parts) == len(tree)


def test_a_position_bias_is_refused():
    attention = BlockAttention(random_branches(0)[:1], torch.float32, CPU)
    states = torch.zeros(90, 1, HEAD_DIM)
    with pytest.raises(NotImplementedError, match="position_bias"):
        attention.attend(states, states, states, {"position_bias": states})
