"""The maths against the papers' own code."""

import json
import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from helpers import ROOT, make_episode, make_group
from trimtab.algorithms import advantages, gae
from trimtab.algorithms.filters import dynamic_sampling, score_stds, select_by_variance
from trimtab.algorithms.losses import (
    LossDenominators,
    LossInputs,
    aggregate,
    kl_estimate,
    masked,
    objective,
    policy_loss,
    sequence_mask,
)
from trimtab.algorithms.settings import (
    AdvantageSettings,
    FilterSettings,
    LossSettings,
    MethodSettings,
)
from trimtab.episodes import Group, Task, Tokens
from trimtab.models.logprobs import TokenLogprobs
from trimtab.training.batch import build_training_batch
from trimtab.training.metrics import mutual_information
from trimtab.training.settings import RLSettings

FOLDER = Path(os.environ.get("TRIMTAB_TEST_VECTORS", ROOT / "tests/vectors"))
CASES = [
    pytest.param(case, file["tolerance"], id=f"{case['op']}:{case['id']}")
    for file in (json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json")))
    for case in file["cases"]
]
pytestmark = pytest.mark.conformance


def tensors(inputs, *names):
    return [torch.tensor(inputs[name], dtype=torch.float64, requires_grad=True) for name in names]


def mask_of(inputs):
    return torch.tensor(inputs["mask"], dtype=torch.bool)


def reduce(values, mask, params):
    totals = LossDenominators.of(mask, params.get("max_tokens") or 1)
    return aggregate(values, mask, params["aggregation"], totals)


def with_gradient(loss, leaf):
    return {"loss": loss, "grad": torch.autograd.grad(loss, leaf, retain_graph=True)[0]}


def loss_settings(params):
    keys = {key: value for key, value in params.items() if key not in ("loss", "max_tokens")}
    keys = {key: value for key, value in keys.items() if value is not None}
    if params["loss"] == "ppo":
        keys.setdefault("dual_clip", None)
    return LossSettings(name=params["loss"], **keys)


def advantage_settings(params):
    names = {"estimator": "name", "advantage_clip": "clip"}
    keys = {names.get(key, key): value for key, value in params.items() if value is not None}
    return AdvantageSettings(**{"format_penalty": 0.0, **keys})


def batch_advantages(records, settings):
    """Through the RL loop's own path, with one token for each turn."""
    groups, order = [], []
    for name in dict.fromkeys(record["group"] for record in records):
        places = [at for at, record in enumerate(records) if record["group"] == name]
        episodes = [episode_of(records[at]) for at in places]
        groups.append(Group(Task(name, {}), tuple(episodes)))
        order += [(at, turn) for at in places for turn in range(len(records[at]["rewards"]))]
    entropy = [[records[at].get("entropy", {turn: 0})[turn]] for at, turn in order]
    entropy = torch.tensor(entropy, dtype=torch.float64)
    given = SimpleNamespace(
        compute_logprobs=lambda *_: TokenLogprobs(entropy * 0, entropy, entropy > -1),
        model=SimpleNamespace(dtype=torch.float64),
    )
    experience = build_training_batch(groups, given, given, RLSettings(advantage=settings), 1.0)
    return [value for _, value in sorted(zip(order, flat(experience.advantages), strict=True))]


def episode_of(record):
    episode = make_episode(record["rewards"], record["valid"], record.get("obs"))
    turns = (replace(turn, tokens=Tokens("", (0,), (0,), (0.0,))) for turn in episode.turns)
    return replace(episode, turns=tuple(turns))


def per_turn(records, function):
    """Applies a function of one group's episodes, and gives its values in the records' order."""
    values = [None] * len(records)
    for group in {record["group"] for record in records}:
        places = [at for at, record in enumerate(records) if record["group"] == group]
        own = [records[at] for at in places]
        flat = iter(function(list(map(episode_of, own))))
        for at in places:
            values[at] = [next(flat) for _ in records[at]["rewards"]]
    return [value for episode in values for value in episode]


def run_aggregate(params, inputs):
    (values,) = tensors(inputs, "values")
    return with_gradient(reduce(values, mask_of(inputs), params), values)


def run_policy_loss(params, inputs):
    given = LossInputs(*tensors(inputs, "logp", "old_logp", "advantages"), mask_of(inputs))
    settings = loss_settings(params)
    loss = policy_loss(given, settings)
    return with_gradient(reduce(loss.values, given.mask, params), given.logp) | {
        "clip_fraction": int(loss.clipped.sum()) / max(int(given.mask.sum()), 1),
        "row_kept": sequence_mask(given, settings.seq_mask_delta or 0.0).flatten(),
    }


def run_kl_loss(params, inputs):
    (logp, ref_logp), mask = tensors(inputs, "logp", "ref_logp"), mask_of(inputs)
    per_token = kl_estimate(logp, ref_logp, mask, params["estimator"])
    return with_gradient(reduce(per_token, mask, params), logp) | {"per_token": per_token}


def run_group_advantage(params, inputs):
    settings, records = advantage_settings(params), inputs["episodes"]
    functions = {
        "episode_advantages": advantages.grpo,
        "step_returns": advantages.step_returns,
        "step_advantages": advantages.step_advantages,
    }

    def step_group_names(episodes):
        groups = advantages.step_groups(episodes, settings.similarity)
        names = {at: name for members in groups for name in [object()] for at in members}
        return [names[at] for at in sorted(names)]

    numbers = {}
    names = per_turn(records, step_group_names)
    return {
        key: per_turn(records, lambda episodes, function=function: function(episodes, settings))
        for key, function in functions.items()
    } | {
        "step_group": [numbers.setdefault(name, len(numbers)) for name in names],
        "advantages": batch_advantages(records, settings),
    }


def run_dynamic_sampling(params, inputs):
    def roll_out(round_):
        return [make_group(each, (round_, at)) for at, each in enumerate(inputs["rounds"][round_])]

    batch = dynamic_sampling(roll_out, params["groups"], params["max_rounds"])
    return {"kept": [group.task.id for group in batch.kept], "rounds_used": batch.rounds}


def run_variance_filter(params, inputs):
    deviations = score_stds(list(map(make_group, inputs["returns"])), AdvantageSettings())
    kept = select_by_variance(deviations, FilterSettings(name="variance", **params))
    return {"std": deviations.tolist(), "kept": kept}


def run_kl_reward(params, inputs):
    (rewards, *logps), mask = tensors(inputs, "rewards", "old_logp", "ref_logp"), mask_of(inputs)
    costs = params["kl_coef"] * kl_estimate(*logps, mask, params["estimator"])
    return {"rewards": masked(rewards - costs, mask)}


@torch.no_grad()
def run_gae(params, inputs, estimate=gae.gae, **more):
    (rewards, values), mask = tensors(inputs, "rewards", "values"), mask_of(inputs)
    raw = estimate(rewards, values, mask, **params, **more)
    return {"advantages": gae.whiten(raw, mask), "returns": masked(raw + values, mask)}


def run_bilevel_gae(params, inputs):
    return run_gae(params, inputs, gae.bilevel_gae, turn_ends=torch.tensor(inputs["turn_end"]) > 0)


def run_value_loss(params, inputs):
    values, *fixed = tensors(inputs, "values", "old_values", "returns")
    errors = gae.value_loss(values, *fixed, params["value_clip"])
    return with_gradient(reduce(errors, mask_of(inputs), params), values)


def run_mutual_information(params, inputs):
    counts = (torch.tensor(inputs[name]) for name in ("lengths", "own_prompt"))
    return mutual_information(*tensors(inputs, "logp_sum"), *counts)


def run_objective(params, inputs):
    method = MethodSettings(
        loss=loss_settings(params["policy"]),
        advantage=advantage_settings(params["advantage"]),
        kl={"estimator": params["kl_estimator"], "coef": params["kl_coef"]},
        entropy_coef=params["entropy_coef"],
    )
    rows = batch_advantages(inputs["episodes"], method.advantage)
    logp, old_logp, ref_logp, entropy = tensors(inputs, "logp", "old_logp", "ref_logp", "entropy")
    mask = mask_of(inputs)
    per_token = torch.tensor(rows)[:, None].expand_as(logp)
    given = LossInputs(logp, old_logp, per_token, mask, ref_logp, entropy)
    totals = LossDenominators.of(mask, params["policy"].get("max_tokens") or 1)
    terms = objective(given, method, totals)
    gradients = with_gradient(terms.loss, logp)
    entropy_gradient = with_gradient(terms.loss, entropy)["grad"]
    return vars(terms) | gradients | {"row_advantages": rows, "grad_entropy": entropy_gradient}


def flat(value):
    if isinstance(value, torch.Tensor):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [number for part in value for number in flat(part)]
    return [float(value)]


def test_the_folder_holds_cases():
    assert CASES, f"no vectors in {FOLDER}"


@pytest.mark.parametrize(("case", "tolerance"), CASES)
def test_vector(case, tolerance):
    got = globals()[f"run_{case['op']}"](case["params"], case["inputs"])
    for name, expected in case["expected"].items():
        np.testing.assert_allclose(
            flat(got[name]), flat(expected), err_msg=name, strict=True, **tolerance
        )
