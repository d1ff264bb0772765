"""The maths against the papers' own code."""

import json
import os
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import torch

from helpers import ROOT, make_episode, make_group
from trimtab.algorithms import advantages
from trimtab.algorithms.aggregation import Totals, aggregate
from trimtab.algorithms.filters import fill_batch
from trimtab.algorithms.losses import LossInputs, kept_rows, kl_estimate, policy_loss
from trimtab.algorithms.objective import objective
from trimtab.algorithms.settings import AdvantageSettings, LossSettings, MethodSettings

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
    totals = Totals.of(mask, params.get("max_tokens") or 1)
    return aggregate(values, mask, params["aggregation"], totals)


def with_gradient(loss, leaf):
    return {"loss": loss, "grad": torch.autograd.grad(loss, leaf, retain_graph=True)[0]}


def loss_settings(params):
    dials = {key: value for key, value in params.items() if key not in ("loss", "max_tokens")}
    dials = {key: value for key, value in dials.items() if value is not None}
    if params["loss"] == "ppo":
        dials.setdefault("dual_clip", None)
    return LossSettings(name=params["loss"], **dials)


def advantage_settings(params):
    dials = {key: value for key, value in params.items() if value is not None}
    name = dials.pop("estimator")
    unknown = set(dials) - set(AdvantageSettings.model_fields)
    if name not in get_args(AdvantageSettings.model_fields["name"].annotation) or unknown:
        pytest.skip(f"Trimtab has no {name} estimator with {sorted(unknown)}")
    return AdvantageSettings(name=name, **{"format_penalty": 0.0, **dials})


def per_turn(records, function):
    """Applies a function of one group's episodes, and gives its values in the records' order."""
    values = [None] * len(records)
    for group in {record["group"] for record in records}:
        places = [at for at, record in enumerate(records) if record["group"] == group]
        own = [records[at] for at in places]
        flat = iter(function([make_episode(r["rewards"], r["valid"], r.get("obs")) for r in own]))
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
        "row_kept": kept_rows(given, settings.seq_mask_delta or 0.0).flatten(),
    }


def run_kl_loss(params, inputs):
    (logp, ref_logp), mask = tensors(inputs, "logp", "ref_logp"), mask_of(inputs)
    per_token = kl_estimate(logp, ref_logp, mask, params["estimator"])
    return with_gradient(reduce(per_token, mask, params), logp) | {"per_token": per_token}


def run_group_advantage(params, inputs):
    settings, records = advantage_settings(params), inputs["episodes"]
    functions = {
        "advantages": advantages.group_advantages,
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
    } | {"step_group": [numbers.setdefault(name, len(numbers)) for name in names]}


def run_dynamic_sampling(params, inputs):
    def roll_out(round_):
        return [make_group(each, (round_, at)) for at, each in enumerate(inputs["rounds"][round_])]

    batch = fill_batch(roll_out, params["groups"], params["max_rounds"])
    return {"kept": [group.task.id for group in batch.kept], "rounds_used": batch.rounds}


def run_objective(params, inputs):
    method = MethodSettings(
        loss=loss_settings(params["policy"]),
        advantage=advantage_settings(params["advantage"]),
        kl={"estimator": params["kl_estimator"], "coef": params["kl_coef"]},
        entropy_coef=params["entropy_coef"],
    )
    rows = per_turn(inputs["episodes"], lambda e: advantages.group_advantages(e, method.advantage))
    logp, old_logp, ref_logp, entropy = tensors(inputs, "logp", "old_logp", "ref_logp", "entropy")
    mask = mask_of(inputs)
    given = LossInputs(logp, old_logp, torch.tensor(rows)[:, None].expand_as(logp), mask)
    totals = Totals.of(mask, params["policy"].get("max_tokens") or 1)
    terms = objective(given, ref_logp, entropy, method, totals)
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
    run = globals().get(f"run_{case['op']}")
    if run is None:
        pytest.skip(f"Trimtab has no method that uses {case['op']}")
    got = run(case["params"], case["inputs"])
    for name, expected in case["expected"].items():
        np.testing.assert_allclose(
            flat(got[name]), flat(expected), err_msg=name, strict=True, **tolerance
        )
