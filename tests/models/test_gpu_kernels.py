"""What can be checked of the GPU's training kernels without a GPU."""

import json
import os
import random
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.nn.attention.flex_attention import create_mask

from helpers import family_policy
from trimtab.episodes import Row
from trimtab.inference.base import SamplingRequest
from trimtab.inference.paged.sampler import PagedSampler
from trimtab.models import probes
from trimtab.models.critic import Critic
from trimtab.models.kernels import compilation, flex_attention
from trimtab.models.kernels.flex_attention import BLOCK_SIZE, pad_to_blocks, tree_block_mask
from trimtab.models.prefix_tree import PrefixTree

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
ROOT = Path(__file__).parents[2]
TRITON_PYTHON = ROOT / ".venv/vllm/bin/python"


@pytest.fixture
def compilations(monkeypatch):
    """Lets Dynamo trace as it would for a GPU, and runs its graphs as they are."""
    counter = CompileCounter()
    trace = partial(torch.compile, backend=counter)
    monkeypatch.setattr(torch, "compile", lambda f, options=None, **rest: trace(f, **rest))
    yield counter
    compilation.compiled.cache_clear()
    torch.compiler.reset()


def dense_flex(query, key, value, score_mod, block_mask, scale, return_aux, **_):
    """Has FlexAttention's meaning, with the backward pass that it lacks on a CPU."""
    key, value = (
        each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value)
    )
    allowed = create_mask(block_mask.mask_mod, 1, 1, *block_mask.seq_lengths, "cpu")
    scores = score_mod(scale * query @ key.mT, *[None] * 4).masked_fill(~allowed, -torch.inf)
    return scores.softmax(-1) @ value, return_aux._replace(lse=scores.logsumexp(-1))


def blocks_of(counts, indices):
    table = torch.zeros_like(indices[0, 0], dtype=torch.bool)
    for row, count in enumerate(counts[0, 0]):
        table[row, indices[0, 0, row, :count].long()] = True
    return table


@pytest.mark.parametrize("window", [None, 5, 300])
@pytest.mark.parametrize("seed", range(6))
def test_the_block_mask_is_the_ancestor_relation_and_skips_what_it_can(seed, window):
    rng, tree, sequences = random.Random(seed), PrefixTree(), [(1,) * 400]
    for _ in range(9):
        stem = rng.choice(sequences)[: rng.randint(0, 700)]
        sequences.append(stem + tuple(rng.choices(range(3), k=rng.randint(1, 200))))
    for ids in sorted(sequences):
        tree.add(ids)
    branches = pad_to_blocks(tree.take_new())
    mask = tree_block_mask(branches, torch.device("cpu"), window)
    expected = torch.zeros(mask.seq_lengths, dtype=torch.bool)
    for branch in branches:
        for at in range(branch.start, len(branch.path)):
            expected[branch.path[at], branch.path[: at + 1][-(window or 0) :]] = True
    assert torch.equal(create_mask(mask.mask_mod, 1, 1, *mask.seq_lengths, "cpu")[0, 0], expected)

    by_block = expected.unflatten(1, (-1, BLOCK_SIZE)).unflatten(0, (-1, BLOCK_SIZE))
    partly = blocks_of(mask.kv_num_blocks, mask.kv_indices)
    fully = blocks_of(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert torch.equal(fully, by_block.all(3).all(1))
    assert not (partly & fully).any()
    needed = by_block.any(3).any(1)
    assert torch.equal((partly | fully) & (needed if window else True), needed)
    assert torch.equal(blocks_of(mask.q_num_blocks, mask.q_indices), partly.T)
    assert torch.equal(blocks_of(mask.full_q_num_blocks, mask.full_q_indices), fully.T)


@pytest.mark.parametrize("family", ["Qwen3", "Gemma 2", "gpt-oss"])
def test_flex_attention_passes_its_check(family, compilations, monkeypatch, messages):
    logprob_model = family_policy(family).logprob_model
    logprob_model.use_flex, logprob_model.callback = True, messages
    probes.check_gpu_kernels(logprob_model, gradients=False)
    monkeypatch.setattr(flex_attention, "flex_attention", dense_flex)
    for trained in (logprob_model, Critic(logprob_model)):
        probes.check_gpu_kernels(trained, gradients=True)
        assert (trained.use_flex, messages.texts) == (True, [])


@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_wrong_kernel_is_turned_off_aloud(fault, compilations, monkeypatch, messages):
    def wrong(query, key, value, **options):
        return dense_flex(
            query, key, 2 * value if fault == "forward" else value.detach(), **options
        )

    monkeypatch.setattr(flex_attention, "flex_attention", wrong)
    logprob_model = family_policy("Qwen3").logprob_model
    logprob_model.use_flex, logprob_model.callback = True, messages
    probes.check_gpu_kernels(logprob_model, gradients=True)
    (said,) = messages.texts
    assert not logprob_model.use_flex
    assert ("log-probabilities are off" if fault == "forward" else "gradient is off") in said


def test_layers_compile_whole_and_once_for_every_size(compilations, messages):
    policy = family_policy("Qwen3")
    policy.logprob_model.callback = messages
    probes.enable_gpu_kernels(policy.logprob_model)
    sampler = PagedSampler(policy)
    assert sampler.check() is None
    at_start_up = compilations.frame_count
    for length in (3, 64, 1000):
        policy.logprob_model.compute_logprobs([Row.of_turn((5,) * length, (6, 7, 8))])
        sampler.sample([SamplingRequest((length % 7,) * length, 0)] * 9, 1.0, 2)
    assert (policy.logprob_model.compile_layers, messages.texts) == (True, [])
    # They are a layer for training, one for sampling, the head, and one more that the package
    # `kernels` causes by changing a global. A break in a graph would add several.
    assert compilations.frame_count == at_start_up <= 4


@pytest.mark.slow
def test_the_triton_kernel_matches_the_reference_in_tritons_interpreter():
    job = [TRITON_PYTHON, ROOT / "tests/triton_job.py"]
    variables = os.environ | {"PYTHONPATH": str(ROOT / "components"), "TRITON_INTERPRET": "1"}
    errors = json.loads(subprocess.check_output(job, env=variables).splitlines()[-1])
    assert len(errors) == 8
    assert max(errors) < 1e-5
