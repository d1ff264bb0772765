import math
from dataclasses import replace

import pytest
import torch

from helpers import LIMITS, gradient_of, lake_tasks, make_policy, make_rollouts, weights_of
from trimtab.algorithms.presets import PRESETS
from trimtab.episodes import episodes_of, turns_of
from trimtab.models.critic import Critic
from trimtab.rollout.actors import local_actor
from trimtab.training.batch import build_training_batch
from trimtab.training.engines.base import make_engine
from trimtab.training.learner import accumulate_gradients, update_policy
from trimtab.training.settings import RLSettings


def roll_out(policy, temperature=1.0):
    return make_rollouts().rollout(local_actor(policy, LIMITS, temperature), lake_tasks(6), 4, 0)


def test_training_sees_the_sampled_ids_even_when_their_text_encodes_to_others():
    policy = make_policy()  # Untrained, so it samples bytes that are no valid text.
    groups = roll_out(policy)
    turns = turns_of(episodes_of(groups))
    assert any(policy.chat_tokenizer.encode(t.reply)[:7] != t.tokens.reply[:7] for t in turns)

    batch = build_training_batch(
        groups, policy.logprob_model, policy.logprob_model, RLSettings(), 1.0
    )
    sampled = [turn.tokens.prompt + turn.tokens.reply for turn in turns]
    assert [row.ids for row in batch.sequences.rows] == sampled
    assert [policy.chat_tokenizer.row(turn).ids for turn in turns] == sampled
    assert batch.metrics()["sampler_gap"] < 1e-4


@pytest.mark.parametrize("engine_name", ["torch", "deepspeed"])
@pytest.mark.parametrize("algorithm", ["sampo", "grpo", "starpo_grpo"])
@pytest.mark.parametrize("rows", [1, 7, 23])
def test_the_gradient_is_the_same_however_the_batch_is_cut(
    warm_start, engine_name, algorithm, rows
):
    settings, collector = RLSettings(algorithm=algorithm, engine=engine_name), warm_start()
    # Hot, so that replies differ in length and a mean of means would show.
    batch = build_training_batch(
        roll_out(collector, 3.0),
        collector.logprob_model,
        make_policy().logprob_model,
        settings,
        1.0,
    )
    assert len(batch.old.mask[:7].sum(1).unique()) > 1

    def gradient(**compute):
        policy = warm_start(**compute)
        engine = make_engine(policy.logprob_model, settings)
        accumulate_gradients(engine, batch, list(range(rows)), settings, LIMITS)
        return gradient_of(policy.model)

    whole = gradient(prefix_tree=False, tokens_per_pass=10**6)
    assert whole.norm() > 0
    for compute in (
        {"tokens_per_pass": 1},
        {"tokens_per_pass": 101},
        {"prefix_tree": False, "tokens_per_pass": 101},
    ):
        assert (gradient(**compute) - whole).norm() < 1e-4 * whole.norm()


@pytest.mark.parametrize(
    ("algorithm", "changes"),
    [
        *((name, {}) for name in PRESETS),
        *(
            ("sampo", each)
            for each in ({"minibatch_rows": 8}, {"passes": 2}, {"entropy_floor": {"nats": 1}})
        ),
    ],
)
def test_leaving_the_old_policys_pass_to_the_update_changes_nothing(warm_start, algorithm, changes):
    settings = RLSettings(algorithm=algorithm, engine="torch", **{"minibatch_rows": 1000} | changes)
    groups, reference = roll_out(warm_start(), 1.0), make_policy().logprob_model

    def learn(is_on_policy):
        logprob_model = warm_start(tokens_per_pass=100).logprob_model
        critic = Critic(warm_start().logprob_model) if settings.has_critic else None
        batch = build_training_batch(
            groups, logprob_model, reference, settings, 1.0, critic, 0.0, is_on_policy
        )
        rows, engine = list(range(len(batch.sequences))), make_engine(logprob_model, settings)
        stats = accumulate_gradients(engine, batch, rows, settings, LIMITS)
        return (
            batch,
            batch.metrics() | {"loss": stats.loss},
            gradient_of(logprob_model.model),
        )

    (lazy, measured, gradient), (_, expected, plain) = learn(True), learn(False)
    needs_it_first = algorithm in ("empg", "starpo_ppo", "starpo_grpo", "sampo_plus")
    assert (lazy.old_source == "update") == (not changes and not needs_it_first)
    assert measured == pytest.approx(expected, abs=1e-5, rel=1e-4)
    assert (gradient - plain).norm() < 1e-4 * plain.norm()


def test_an_update_without_the_old_and_reference_passes_gives_the_same_weights(warm_start):
    groups = roll_out(warm_start(), 1.0)

    def learn(reference, **changes):
        common = {"engine": "torch", "kl": {"coef": 0}, "minibatch_rows": 8, "learning_rate": 1e-4}
        settings, policy = RLSettings(algorithm="grpo", **common, **changes), warm_start()
        batch = build_training_batch(groups, policy.logprob_model, reference, settings, 1.0)
        metrics = update_policy(
            make_engine(policy.logprob_model, settings), batch, settings, LIMITS, 0
        )
        return metrics | batch.metrics(), weights_of(policy.model)

    expected, plain = learn(warm_start().logprob_model)
    found, cheap = learn(None, recompute_logprobs=False, diagnostics={"kl_reference": False})
    assert expected["optimizer_steps"] > 2
    assert set(expected) - set(found) == {"kl_reference", "sampler_gap", "sampler_gap_mean"}
    assert found["kl_old"] == pytest.approx(expected["kl_old"], abs=1e-5)
    assert found["entropy"] == pytest.approx(expected["entropy"], rel=0.1)
    assert (cheap - plain).norm() < 0.01 * (plain - weights_of(warm_start().model)).norm()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"diagnostics": {"kl_reference": False}}, "needs 'kl.coef: 0'"),
        ({"recompute_logprobs": False, "algorithm": "empg"}, "need the pass"),
        ({"recompute_logprobs": False, "entropy_floor": {}}, "need the pass"),
        ({"recompute_logprobs": False, "correction": {"name": "mask"}}, "has no effect"),
        ({"max_reply_prob": 0.9, "algorithm": "starpo_s"}, "needs 'unit: turn'"),
    ],
)
def test_a_saving_that_the_method_cannot_make_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        RLSettings(**changes)


@pytest.mark.parametrize(("name", "factor"), [("none", 1), ("truncate", 2), ("mask", 0)])
def test_the_correction_weighs_the_policy_term(warm_start, name, factor):
    policy = warm_start()

    def gradient(groups, **changes):
        settings = RLSettings(engine="torch", kl={"coef": 0}, entropy_coef=0, **changes)
        batch = build_training_batch(
            groups, policy.logprob_model, policy.logprob_model, settings, 1.0
        )
        rows = list(range(len(batch.sequences)))
        accumulate_gradients(
            make_engine(policy.logprob_model, settings), batch, rows, settings, LIMITS
        )
        return gradient_of(policy.model)

    def underrated(turn):
        logprobs = tuple(each - math.log(3) for each in turn.tokens.logprobs)
        return replace(turn, tokens=replace(turn.tokens, logprobs=logprobs))

    def off_policy(group):
        episodes = (replace(e, turns=tuple(map(underrated, e.turns))) for e in group.episodes)
        return replace(group, episodes=tuple(episodes))

    plain = gradient(groups := roll_out(policy))
    assert plain.norm() > 0
    corrected = gradient(list(map(off_policy, groups)), correction={"name": name})
    assert torch.allclose(corrected, factor * plain)


def test_deepspeed_and_torch_take_the_same_steps(warm_start):
    def train(engine_name):
        policy = warm_start(tokens_per_pass=100)
        settings = RLSettings(
            engine=engine_name, learning_rate=1e-3, minibatch_rows=16, max_grad_norm=0.1
        )
        batch = build_training_batch(
            roll_out(policy), policy.logprob_model, policy.logprob_model, settings, 1.0
        )
        measured = update_policy(
            make_engine(policy.logprob_model, settings), batch, settings, LIMITS, 0
        )
        return weights_of(policy.model), measured

    (ours, measured), (theirs, expected) = train("deepspeed"), train("torch")
    assert torch.equal(ours, theirs)
    assert measured == expected
    assert measured["staleness_max"] == measured["optimizer_steps"] - 1 > 1
    assert measured["clip_fraction"] > 0
    assert measured["grad_norm_max"] > 0.1


@pytest.mark.parametrize("engine_name", ["torch", "deepspeed"])
def test_a_step_that_is_not_finite_is_skipped_and_counted(warm_start, engine_name):
    policy, settings = warm_start(), RLSettings(engine=engine_name, minibatch_rows=1000)
    batch = build_training_batch(
        roll_out(policy), policy.logprob_model, policy.logprob_model, settings, 1.0
    )
    poisoned = replace(batch, advantages=batch.advantages * math.nan)
    engine, before = make_engine(policy.logprob_model, settings), weights_of(policy.model)

    measured = update_policy(engine, poisoned, settings, LIMITS, 0)
    assert torch.equal(weights_of(policy.model), before)
    assert (measured["skipped_steps"], measured["tokens_trained"]) == (1, 0)
    assert measured["tokens_dropped_nonfinite"] == batch.old.mask.sum()

    assert update_policy(engine, batch, settings, LIMITS, 0)["optimizer_steps"] == 1
    assert weights_of(policy.model).isfinite().all()
