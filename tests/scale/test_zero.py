"""Two real ranks, under each ZeRO stage, against one process of plain PyTorch."""

import pickle
from functools import cache, partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import zero_job
from helpers import LIMITS, lake_tasks, make_rollouts, run_two_ranks
from trimtab.models.prefix_tree import PrefixTree, pack_by_prefix, partition_micro_batches
from trimtab.models.weights import export
from trimtab.rollout.actors import local_actor


@pytest.fixture(scope="module")
def job(warm_start, tmp_path_factory):
    folder, policy = tmp_path_factory.mktemp("zero"), warm_start()
    groups = make_rollouts().rollout(local_actor(policy, LIMITS, 1.0), lake_tasks(5, size=2), 4, 0)
    groups.sort(key=lambda group: len(set(group.returns[:3])), reverse=True)
    (folder / "groups.pickle").write_bytes(pickle.dumps(groups))
    export(policy, folder / "start")
    policy.model.config.tie_word_embeddings = True
    policy.model.tie_weights()
    export(policy, folder / "tied")
    run_two_ranks("zero_job.py", folder, *zero_job.CASES)
    results = [torch.load(folder / f"rank-{rank}.pt") for rank in range(2)]
    return results, cache(partial(zero_job.alone, folder))


@pytest.mark.slow
@pytest.mark.parametrize("zero", [1, 2, 3])
@pytest.mark.parametrize("name", zero_job.CASES)
def test_two_ranks_make_the_update_of_one_process(job, name, zero):
    results, alone = job
    (found, other), expected = (each[name, zero] for each in results), alone(name)
    assert torch.equal(found["moved"], other["moved"])
    assert found["records"] == other["records"]
    # A NaN step is skipped without a trace, and a checkpoint then replays bit for bit.
    assert found["replays"] == expected["replays"] == [(1, True, True)] * len(found["records"])
    error = (found["moved"] - expected["moved"]).norm() / expected["moved"].norm()
    if name == "bf16":
        assert error < 0.6  # Adam's first steps are signs, which rounding flips.
        norms = [each["records"][0]["grad_norm_max"] for each in (found, expected)]
        assert norms[0] == pytest.approx(norms[1], rel=0.2)
        return
    assert error < 5e-3
    for ours, theirs in zip(found["records"], expected["records"], strict=True):
        for key in {"loss", "grad_norm", "entropy", "kl_reference", "value_loss"} & theirs.keys():
            assert ours[key] == pytest.approx(theirs[key], rel=5e-3, abs=1e-5), key


def dealt(rows, budget, ranks):
    return partition_micro_batches(partial(pack_by_prefix, rows), budget, ranks)


def nodes(rows, batch):
    tree = PrefixTree()
    for index in batch:
        tree.add(rows[index])
    return len(tree)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=9).map(tuple), min_size=1),
    st.integers(1, 40),
    st.integers(1, 5),
)
def test_every_row_is_dealt_once_and_every_rank_has_as_many_passes(rows, budget, ranks):
    hands = dealt(rows, budget, ranks)
    batches = [batch for hand in hands for batch in hand]
    assert sorted(index for batch in batches for index in batch) == list(range(len(rows)))
    assert len(hands) == ranks
    assert len(set(map(len, hands))) == 1
    limit = max(budget, max(map(len, rows)) + budget // 4)
    assert all(nodes(rows, batch) <= limit for batch in batches)


def test_ranks_get_equal_work_and_whole_groups():
    rows = [(group,) * 100 + (reply,) * 5 for reply in range(10, 18) for group in range(4)]
    for (batch,) in dealt(rows, 10_000, 2):
        assert nodes(rows, batch) == 2 * (100 + 8 * 5)
