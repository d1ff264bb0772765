"""What a GPU needs of the update: no waiting, no needless pass, and a way past a lack of memory."""

from contextlib import closing
from dataclasses import replace

import pytest
import torch

from helpers import LIMITS, NoReadBack, lake_tasks, make_policy, make_rollouts, weights_of
from trimtab.algorithms.presets import PRESETS
from trimtab.errors import SettingsError
from trimtab.models.critic import Critic
from trimtab.rollout.actors import local_actor
from trimtab.training import batch as batches
from trimtab.training import learner, sft
from trimtab.training.engines.base import make_engine
from trimtab.training.settings import RLSettings


@pytest.fixture(scope="module")
def groups():
    groups = make_rollouts().rollout(local_actor(make_policy(), LIMITS, 1.0), lake_tasks(8), 4, 0)

    def first_wins(group):  # An untrained policy never does, and equal rewards give no gradient.
        first, *others = group.episodes
        turns = [replace(turn, rewards={"env": 1.0}) for turn in first.turns]
        return replace(group, episodes=(replace(first, turns=tuple(turns)), *others))

    return list(map(first_wins, groups))


def batch_for(groups, policy, settings):
    critic = Critic(make_policy().logprob_model) if settings.has_critic else None
    reference = make_policy(1).logprob_model
    return batches.build_training_batch(
        groups, policy.logprob_model, reference, settings, 1.0, critic
    )


def run_out_of_memory(policy, when, above):
    """Fails the second pass, and every later one, for as long as passes exceed `above` tokens."""
    passes = []

    def fail(*_):
        if len(passes) > 1 and policy.logprob_model.tokens_per_pass > above:
            raise torch.OutOfMemoryError

    def hook(module, inputs, output):
        passes.append(None)
        fail() if when == "forward" else output.register_hook(fail)

    policy.model.model.layers[1].input_layernorm.register_forward_hook(hook)


@pytest.mark.parametrize("algorithm", PRESETS)
def test_micro_batches_read_nothing_back(groups, algorithm, monkeypatch):
    settings, calls = RLSettings(algorithm=algorithm, engine="torch"), []
    policy = make_policy(precision="bf16", tokens_per_pass=300)

    def accumulate(engine, run_passes):
        with NoReadBack():
            calls.append(run_passes())
        return calls[-1]

    monkeypatch.setattr(learner, "accumulate", accumulate)
    monkeypatch.setattr(sft, "accumulate", accumulate)
    batch, engine = batch_for(groups, policy, settings), make_engine(policy.logprob_model, settings)
    learner.accumulate_gradients(engine, batch, [*range(len(batch.sequences))], settings, LIMITS)
    sft.accumulate_gradients(engine, batch.sequences.rows)
    assert min(map(len, calls)) > 1


@pytest.mark.parametrize("correction", ["truncate", "mask", "none"])
def test_in_bf16_one_step_needs_no_pass_for_the_old_policy(groups, correction, monkeypatch):
    bounds = {"name": correction} | ({} if correction == "none" else {"bound": 1.2})
    settings = RLSettings(algorithm="grpo", minibatch_rows=1000, correction=bounds, engine="torch")

    def learn():
        policy = make_policy(2, precision="bf16")  # It is not the policy that sampled.
        batch = batch_for(groups, policy, settings)
        engine = make_engine(policy.logprob_model, settings)
        metrics = learner.update_policy(engine, batch, settings, LIMITS, 0)
        return batch.old_source, metrics | batch.metrics()

    source, found = learn()
    monkeypatch.setattr(batches, "_old_source", lambda *_: "trainer")
    assert source == "update"
    assert found == pytest.approx(learn()[1], rel=1e-3, abs=1e-5)
    assert (found.get("correction_bounded", 0) > 0) == (correction != "none")


@pytest.mark.parametrize("when", ["forward", "backward"])
@pytest.mark.parametrize(
    ("engine", "precision"), [("torch", "fp32"), ("deepspeed", "fp32"), ("deepspeed", "bf16")]
)
def test_running_out_of_memory_shrinks_the_pass_and_changes_nothing(
    groups, engine, precision, when, messages
):
    settings = RLSettings(algorithm="grpo", engine=engine, minibatch_rows=1000, passes=2)

    def learn(tokens):
        policy = make_policy(precision=precision, tokens_per_pass=tokens)
        batch = batch_for(groups, make_policy(precision=precision), settings)
        policy.logprob_model.callback = messages
        run_out_of_memory(policy, when, above=200)
        with closing(make_engine(policy.logprob_model, settings, policy.compute)) as trainer:
            metrics = learner.update_policy(trainer, batch, settings, LIMITS, 0)
        return metrics, weights_of(policy.model)

    (found, weights), (expected, plain) = learn(400), learn(200)
    assert found == expected
    assert torch.equal(weights, plain)
    (said,) = messages.texts
    assert "200 tokens (compute.tokens_per_pass)" in said


def test_scoring_shrinks_its_passes_too(groups):
    policy, rows = make_policy(tokens_per_pass=400), batch_for(groups, make_policy(), RLSettings())
    run_out_of_memory(policy, "forward", above=200)
    found = policy.logprob_model.compute_logprobs(rows.sequences.rows)
    torch.testing.assert_close(found, rows.old)


@pytest.mark.parametrize(
    ("zero", "advice"), [(1, "on a single row"), (2, "Lower compute.tokens_per_pass from 400")]
)
def test_what_cannot_shrink_names_the_way_out(groups, zero, advice):
    policy, settings = make_policy(zero=zero, tokens_per_pass=400), RLSettings()
    rows = batch_for(groups, policy, settings).sequences.rows
    run_out_of_memory(policy, "forward", above=0)
    with (
        closing(make_engine(policy.logprob_model, settings, policy.compute)) as engine,
        pytest.raises(SettingsError, match=advice),
    ):
        sft.accumulate_gradients(engine, rows)
