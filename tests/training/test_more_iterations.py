"""A finished run is given more iterations."""

import pytest
import torch

from helpers import lake_tasks, weights_of
from loops import finish


def last_weights(loop):
    finish(loop)
    return weights_of(loop.learner.engine.logprob_model)


@pytest.mark.parametrize("changes", [{}, {"engine": "deepspeed", "algorithm": "starpo_ppo"}])
def test_the_weights_are_those_of_an_unbroken_run(make_loop, changes):
    finish(make_loop(iterations=2, **changes))
    extended = last_weights(make_loop(iterations=3, **changes))
    assert torch.equal(extended, last_weights(make_loop("unbroken", iterations=3, **changes)))


def test_the_growing_clip_does_not_fall_back(make_loop):
    finish(make_loop(iterations=2, growing_clip={}))
    state = finish(make_loop(iterations=6, growing_clip={}))
    assert [record["max_grad_norm"] for record in state.records] == [0.25, 1, 1, 1, 1, 1]


def test_a_plateau_is_judged_again_on_the_full_window(make_loop):
    def run(iterations):
        # No two returns differ by this tolerance, so every group is flat.
        flat = {"filter": {"name": "none", "tolerance": 1e6}, "stall_iterations": 3}
        return finish(make_loop(tasks=lake_tasks(4), iterations=iterations, **flat))

    assert run(1).ending.kind == "stall"
    assert [run(iterations).iteration for iterations in (5, 9)] == [3, 3]
