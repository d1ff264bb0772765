"""Whole trajectories, the critic, KL in the reward, and the user's own functions."""

import re

import pytest
import torch

from helpers import (
    LIMITS,
    ROOT,
    gradient_of,
    lake_task,
    lake_tasks,
    make_policy,
    make_rollouts,
    tagged,
)
from trimtab.chat.settings import PromptSettings
from trimtab.episodes import Row, episodes_of
from trimtab.errors import SettingsError
from trimtab.models.critic import Critic
from trimtab.rollout.actors import local_actor, reply_from_text
from trimtab.rollout.source import FunctionActor
from trimtab.training.batch import build_training_batch
from trimtab.training.engines.base import make_engine
from trimtab.training.learner import accumulate_gradients, update_critic
from trimtab.training.settings import RLSettings

OWN = """
def reinforce(inputs, settings):
    return -settings.options["scale"] * inputs.advantages * inputs.logp

def returns(episodes, settings):
    return [episode.total_reward for episode in episodes for _ in episode.turns]

def kl_minus_entropy(inputs, settings):
    assert inputs.ref_logp.shape == inputs.entropy.shape == inputs.mask.shape
    assert not inputs.ref_logp.requires_grad
    return 0.3 * (inputs.logp - inputs.ref_logp).square() / 2 - 0.2 * inputs.entropy

def nothing(inputs, settings):
    return 0 * inputs.logp

def too_few(episodes, settings):
    return [1]
"""


@pytest.fixture(scope="module")
def groups(warm_start):
    return make_rollouts().rollout(
        local_actor(warm_start(), LIMITS, 1.0), lake_tasks(8, size=3), 4, 0
    )


def batch_of(groups, policy, reference=None, value_model=None, baseline=0.0, **settings):
    reference = (reference or policy).logprob_model
    return build_training_batch(
        groups, policy.logprob_model, reference, RLSettings(**settings), 1.0, value_model, baseline
    )


def test_a_trajectory_scores_as_its_whole_dialogue_does_in_one_row(warm_start):
    policy = warm_start()
    rollouts = make_rollouts(prompt=PromptSettings(history="all", system="Lake"))

    @FunctionActor
    def goes_up(requests):
        return [
            reply_from_text(tagged("up"), request, policy.chat_tokenizer, LIMITS)
            for request in requests
        ]

    (group,) = rollouts.rollout(goes_up, [lake_task("P_G")], 1, 0)
    turns = [turn.tokens for turn in group.episodes[0].turns]
    ids = turns[-1].prompt + turns[-1].reply
    spans = [range(len(each.prompt), len(each.prompt + each.reply)) for each in turns]
    mask = tuple(any(at in span for span in spans) for at in range(len(ids)))
    whole = Row(ids, mask)
    batch = batch_of([group], policy, algorithm="starpo_grpo")
    torch.testing.assert_close(batch.old.logp, policy.logprob_model.compute_logprobs([whole]).logp)
    assert batch.sequences.turn_ends().nonzero()[:, 1].tolist() == [5, 11, 17, 23]


def test_the_critic_is_the_same_on_a_tree_and_learns_the_episodes_scores(groups, warm_start):
    settings = {"algorithm": "starpo_s", "engine": "torch", "critic": {"learning_rate": 3e-3}}
    critic = Critic(warm_start().logprob_model)
    engine = make_engine(critic, RLSettings(**settings))
    for seed in range(25):
        batch = batch_of(groups, warm_start(), value_model=critic, **settings)
        update_critic(engine, batch, RLSettings(**settings), LIMITS, seed)
    scores = [e.total_reward - 0.1 * sum(not t.valid for t in e.turns) for e in episodes_of(groups)]
    assert batch.targets[:, 0].tolist() == pytest.approx(scores, abs=1e-5)
    assert batch.metrics()["value_explained_variance"] > 0.1

    plain = Critic(warm_start(prefix_tree=False).logprob_model)
    plain.load_state_dict(critic.state_dict())
    rows = batch.sequences.rows
    torch.testing.assert_close(
        plain.compute_logprobs(rows).logp, critic.compute_logprobs(rows).logp
    )

    settings["advantage"] = {"critic_share": 0.0}
    blended = batch_of(groups, warm_start(), value_model=critic, baseline=7, **settings)
    without = batch_of(
        groups, warm_start(), value_model=Critic(warm_start().logprob_model), **settings
    )
    torch.testing.assert_close(blended.advantages, without.advantages)
    torch.testing.assert_close(blended.targets, batch.targets)


def test_bilevel_gae_discounts_a_win_by_the_turn(groups, warm_start):
    advantage = {"name": "bilevel_gae", "turn_gamma": 0.5, "format_penalty": 0}
    critic = Critic(warm_start().logprob_model)
    batch = batch_of(groups, warm_start(), value_model=critic, advantage=advantage)
    expected = [each.total_reward * 0.5 ** (len(each.turns) - 1) for each in episodes_of(groups)]
    assert batch.targets[:, 0].tolist() == expected
    assert 0.5 in expected


def test_kl_in_the_reward_lowers_each_score_and_leaves_the_loss_alone(groups, warm_start):
    def with_coef(coef):
        settings = {"algorithm": "starpo_grpo", "advantage": {"norm": "mean"}, "kl": {"coef": coef}}
        return batch_of(groups, policy, make_policy(), **settings), RLSettings(**settings)

    policy = warm_start()
    (free, free_settings), (taxed, taxed_settings) = with_coef(0), with_coef(0.5)
    costs = 0.5 * (taxed.old.logp - taxed.ref_logp).sum(1).view(-1, 4)
    shift = (free.advantages - taxed.advantages)[:, 0].view(-1, 4)
    torch.testing.assert_close(shift, costs - costs.mean(1, keepdim=True), atol=1e-3, rtol=1e-4)
    engine = make_engine(policy.logprob_model, free_settings.model_copy(update={"engine": "torch"}))
    losses = [
        accumulate_gradients(engine, free, [0, 1], s, LIMITS).loss
        for s in (free_settings, taxed_settings)
    ]
    assert losses[0] == losses[1]


def test_a_loss_and_an_estimator_can_be_the_users_functions(groups, warm_start, tmp_path):
    (own := tmp_path / "own.py").write_text(OWN)
    common = {"algorithm": "grpo", "engine": "torch", "entropy_coef": 0, "kl": {"coef": 0}}
    policy = warm_start()
    batch = batch_of(groups, policy, advantage={"name": f"{own}:returns"}, **common)
    assert set(batch.advantages.flatten().tolist()) == {0, 1}

    def gradient(**loss):
        settings, rows = RLSettings(loss=loss, **common), range(len(batch.sequences))
        accumulate_gradients(
            make_engine(policy.logprob_model, settings), batch, [*rows], settings, LIMITS
        )
        return gradient_of(policy.model)

    doubled = gradient(name=f"{own}:reinforce", options={"scale": 2})
    torch.testing.assert_close(doubled, 2 * gradient(name="ppo"), atol=1e-5, rtol=1e-3)
    with pytest.raises(SettingsError, match="one finite number for each turn"):
        batch_of(groups, policy, advantage={"name": f"{own}:too_few"}, **common)


@pytest.mark.parametrize("unit", ["turn", "trajectory"])
def test_a_custom_loss_can_use_the_reference_and_the_entropy(groups, warm_start, tmp_path, unit):
    (own := tmp_path / "own.py").write_text(OWN)
    common = {"algorithm": "grpo", "engine": "torch", "unit": unit}
    policy = warm_start(tokens_per_pass=100)
    batch = batch_of(groups, policy, make_policy(), **common)

    def gradient(name, kl_coef, entropy_coef):
        kl, loss = {"estimator": "k2", "coef": kl_coef}, {"name": f"{own}:{name}"}
        settings = RLSettings(loss=loss, kl=kl, entropy_coef=entropy_coef, **common)
        engine, rows = make_engine(policy.logprob_model, settings), range(len(batch.sequences))
        accumulate_gradients(engine, batch, [*rows], settings, LIMITS)
        return gradient_of(policy.model)

    built_in = gradient("nothing", 0.3, 0.2)
    assert built_in.norm() > 0
    torch.testing.assert_close(gradient("kl_minus_entropy", 0, 0), built_in, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize("loss", ["reinforce", "reinforce_with_kl"])
def test_the_functions_in_the_docs_train(groups, warm_start, tmp_path, loss):
    page = (ROOT / "docs/methods.md").read_text(encoding="utf-8")
    (own := tmp_path / "mine.py").write_text("".join(re.findall("(?s)```python(.*?)```", page)))
    method = {
        "engine": "torch",
        "loss": {"name": f"{own}:{loss}", "options": {"scale": 2}},
        "advantage": {"name": f"{own}:returns"},
    }
    policy, settings = warm_start(), RLSettings(**method)
    batch, engine = batch_of(groups, policy, **method), make_engine(policy.logprob_model, settings)
    accumulate_gradients(engine, batch, [*range(len(batch.sequences))], settings, LIMITS)
    assert 0 < gradient_of(policy.model).norm() < torch.inf
