"""The total loss: the policy term, plus KL to the reference, less an entropy bonus."""

from dataclasses import dataclass

from torch import Tensor

from trimtab.algorithms.aggregation import Totals, aggregate
from trimtab.algorithms.losses import LossInputs, kl_estimate, policy_loss
from trimtab.algorithms.settings import MethodSettings


@dataclass(frozen=True)
class Objective:
    """One micro-batch's part of each term."""

    loss: Tensor
    policy_loss: Tensor
    kl: Tensor
    entropy: Tensor
    clipped: Tensor
    """[rows, tokens]."""


def objective(
    inputs: LossInputs,
    ref_logp: Tensor,
    entropy: Tensor,
    method: MethodSettings,
    totals: Totals,
    weights: Tensor | None = None,
) -> Objective:
    """`weights` correct the policy term for a sampler that was not quite the old policy."""
    per_token = policy_loss(inputs, method.loss)
    weighted = per_token.values if weights is None else weights * per_token.values
    divergence = kl_estimate(inputs.logp, ref_logp, inputs.mask, method.kl.estimator)
    policy, kl, bonus = (
        aggregate(term, inputs.mask, method.loss.aggregation, totals)
        for term in (weighted, divergence, entropy)
    )
    kl_coef = method.kl.coef if method.kl.placement == "loss" else 0.0
    loss = policy + kl_coef * kl - method.entropy_coef * bonus
    return Objective(loss, policy, kl, bonus, per_token.clipped)
