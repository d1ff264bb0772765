from typing import get_args

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import make_episode, make_group
from trimtab.algorithms.advantages import ESTIMATORS, group_advantages
from trimtab.algorithms.filters import dynamic_sampling, is_flat, select_by_variance
from trimtab.algorithms.losses import LOSSES, LossDenominators, LossInputs, objective
from trimtab.algorithms.presets import PRESETS
from trimtab.algorithms.settings import AdvantageSettings, Aggregation, MethodSettings
from trimtab.errors import TrimtabError
from trimtab.training.settings import RLSettings

advantage_settings = st.builds(
    AdvantageSettings,
    name=st.sampled_from([*ESTIMATORS]),
    stats_over=st.sampled_from(["turn", "episode"]),
    norm=st.sampled_from(["mean", "mean_std"]),
)
rewards = st.sampled_from([0.2, 0.1, -0.1, 1 / 3, 10.9, 1e6 + 0.1]) | st.floats(-100, 100)


@given(advantage_settings, rewards, st.integers(1, 17), st.integers(1, 7))
def test_a_lone_or_constant_group_has_exactly_no_advantage(settings, reward, size, turns):
    episode = make_episode([reward] * turns, states=[f"state {at}" for at in range(turns)])
    assert group_advantages([episode] * size, settings).tolist() == [0.0] * (size * turns)


@given(advantage_settings, st.lists(st.lists(st.tuples(rewards, st.booleans())), max_size=6))
def test_advantages_are_finite_and_one_per_turn(settings, group):
    episodes = [make_episode([r for r, _ in turns], [v for _, v in turns]) for turns in group]
    advantages = group_advantages(episodes, settings)
    assert advantages.shape == (sum(map(len, group)),)
    assert np.isfinite(advantages).all()


def test_the_format_penalty_stays_on_its_own_turn():
    episodes = [make_episode([0, 1], [1, 0], ["a", "b"]), make_episode([0, 1], [1, 1], ["a", "b"])]
    first, invalid, other_first, valid = group_advantages(episodes, RLSettings().advantage)
    assert first == other_first
    assert invalid < 0 < valid


@given(
    st.sampled_from([*LOSSES]),
    st.sampled_from(get_args(Aggregation)),
    st.integers(1, 13),
    st.integers(1, 13),
)
def test_the_gradient_ignores_the_cut_and_masked_values(loss, aggregation, rows, cut):
    rng = torch.Generator().manual_seed(rows)
    mask = torch.rand(rows, 5, generator=rng) < 0.6
    logp, old, ref, entropy, advantages = torch.randn(5, rows, 5, generator=rng).double()
    method = MethodSettings(loss={"name": loss, "aggregation": aggregation, "seq_mask_delta": 0.1})

    def gradient(size, filler):
        leaf = torch.where(mask, logp, filler).requires_grad_()
        for part in torch.arange(rows).split(size):
            inputs = LossInputs(
                *(each[part] for each in (leaf, old, advantages, mask, ref, entropy))
            )
            objective(inputs, method, LossDenominators.of(mask, 8)).loss.backward()
        return leaf.grad

    torch.testing.assert_close(gradient(cut, torch.nan), gradient(rows, 0.0))
    assert not gradient(cut, torch.nan)[~mask].any()


@given(st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=1, max_size=4))
def test_the_filter_always_fills_the_batch_within_its_rounds(contrasts):
    def roll_out(round_):
        return [make_group([0, contrast]) for contrast in contrasts[round_]]

    batch = dynamic_sampling(roll_out, 4, max_rounds=len(contrasts))
    assert len(batch.kept) == 4
    assert len(batch.sampled) == 4 * batch.rounds
    assert sum(not is_flat(group) for group in batch.kept) == min(4, sum(map(sum, contrasts)))


def test_sampo_has_the_papers_values():
    sampo = RLSettings(algorithm="sampo")
    assert (sampo.loss.name, sampo.loss.clip_low, sampo.loss.clip_high) == ("gspo", 0.003, 0.004)
    assert sampo.loss.aggregation == "seq-mean-token-mean"
    assert (sampo.advantage.name, sampo.advantage.gamma, sampo.advantage.omega) == (
        "gigpo",
        0.95,
        1,
    )
    assert (sampo.advantage.norm, sampo.advantage.format_penalty) == ("mean_std", 0.1)
    assert (sampo.filter.name, sampo.filter.max_rounds) == ("dynamic", 3)
    assert (sampo.kl.estimator, sampo.kl.coef, sampo.entropy_coef) == ("k3", 0.01, 0.001)


def test_a_custom_loss_without_a_gradient_or_of_another_shape_is_reported():
    logp, mask = torch.zeros(2, 3, requires_grad=True), torch.ones(2, 3, dtype=torch.bool)
    inputs = LossInputs(logp, logp.detach(), torch.ones(2, 3), mask, logp.detach(), logp.detach())

    def compute(loss):
        objective(inputs, MethodSettings(loss={"name": loss}), LossDenominators.of(mask, 3))

    with pytest.warns(UserWarning, match="has no gradient"):
        compute(lambda inputs, _: inputs.old_logp)
    with pytest.raises(TrimtabError, match=r"of shape \[2, 3\], but gave \[\]"):
        compute(lambda inputs, _: inputs.logp.mean())


def test_a_hyperparameter_changes_only_itself_and_another_loss_gets_its_own_bounds():
    assert RLSettings(loss={"clip_low": 0.03}).loss.clip_high == 0.004
    assert RLSettings(loss={"name": "ppo"}).loss.clip_high == 0.2
    assert RLSettings(algorithm="grpo", loss={"name": "gspo"}).loss.clip_high == 0.004


@pytest.mark.parametrize("name", PRESETS)
def test_resolved_settings_read_back_the_same(name):
    settings = RLSettings(algorithm=name)
    assert RLSettings(**settings.model_dump()) == settings


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"algorithm": "starpo_s", "unit": "turn"}, "needs 'unit: trajectory'"),
        ({"unit": "trajectory"}, "gigpo works per turn"),
        ({"algorithm": "starpo_grpo", "advantage": {"stats_over": "turn"}}, "one score"),
        ({"algorithm": "starpo_ppo", "advantage": {"name": "bilevel_gae"}}, "no KL in the reward"),
        ({"algorithm": "starpo_s", "advantage": {"norm": "mean"}}, "no effect on gae"),
        ({"advantage": {"critic_share": 0.5}}, "no effect on gigpo"),
        ({"critic": {"value_clip": 1}}, "gigpo has none"),
        ({"kl": {"estimator": "k1"}}, "expected gradient is zero"),
        ({"filter": {"rule": "min_p"}}, "no effect on dynamic"),
        ({"advantage": {"clip": [1, 3]}}, "from below 0"),
        ({"algorithm": "starpo_s", "replay": {"ratio": 1}}, "replay trains on single turns"),
        ({"replay": {"expert": True}}, "set 'replay.ratio' too"),
        ({"replay": {"max_age": 3}}, "set 'replay.ratio' too"),
        ({"target_kl": 0.1}, "no effect without 'learning_rate: auto'"),
        ({"algorithm": "grpo", "loss": {"clip_by_length": True}}, "no effect on ppo"),
        ({"loss": {"name": "gpso"}}, "Did you mean 'gspo'"),
    ],
)
def test_a_combination_that_makes_no_sense_is_refused_with_the_reason(given, reason):
    with pytest.raises(ValueError, match=reason):
        RLSettings(**given)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_variant_can_be_set_alone_on_every_preset(preset):
    variants = {
        "loss": ["ppo", "gspo", "cispo", "sapo"],
        "advantage": ["grpo", "gigpo", "empg", "gae"],
        "filter": ["none", "dynamic", "variance"],
    }
    for part, names in variants.items():
        for name in names:
            assert (
                getattr(RLSettings(algorithm=preset, **{part: {"name": name}}), part).name == name
            )
    for placement, estimator in (("loss", "k3"), ("reward", "k1")):
        assert RLSettings(algorithm=preset, kl={"placement": placement}).kl.estimator == estimator


def test_ties_in_the_variance_filter_go_to_the_earlier_group():
    settings = RLSettings(algorithm="starpo_s", filter={"value": 0.5}).filter
    assert select_by_variance(np.array([1.0, 2, 1, 1]), settings) == [0, 1]
