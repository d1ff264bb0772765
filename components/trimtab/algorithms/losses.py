"""Policy losses and KL estimators, per token. Every tensor is [rows, tokens]."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from trimtab.algorithms.settings import (
    Aggregation,
    CorrectionSettings,
    KlEstimator,
    LossSettings,
    MethodSettings,
)
from trimtab.errors import SettingsError
from trimtab.utils import plugins


@dataclass(frozen=True)
class LossDenominators:
    """The denominators of a whole mini-batch, across all of its micro-batches."""

    rows: int
    tokens: int
    max_tokens: int
    """The fixed length budget of a row."""

    @classmethod
    def of(cls, mask: Tensor, max_tokens: int) -> Self:
        return cls(int(mask.any(dim=1).sum()), int(mask.sum()), max_tokens)


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """Zero outside the mask, even where `values` is not finite."""
    return torch.where(mask, values, 0.0)


def row_means(values: Tensor, mask: Tensor) -> Tensor:
    """[rows, tokens] to [rows, 1]. An empty row gives 0."""
    return masked(values, mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)


def aggregate(values: Tensor, mask: Tensor, how: Aggregation, totals: LossDenominators) -> Tensor:
    """These rows' part of the mini-batch's value. The parts of all micro-batches add up to it."""
    if how == "seq-mean-token-mean":
        return row_means(values, mask).sum() / max(totals.rows, 1)
    denominator = {
        "token-mean": totals.tokens,
        "seq-mean-token-sum": totals.rows,
        "seq-mean-token-sum-norm": totals.rows * totals.max_tokens,
    }[how]
    return masked(values, mask).sum() / max(denominator, 1)


@dataclass(frozen=True)
class LossInputs:
    logp: Tensor
    old_logp: Tensor
    advantages: Tensor
    mask: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return masked(self.logp - self.old_logp, self.mask)

    @property
    def ratio(self) -> Tensor:
        return self.log_ratio.clamp(-20, 20).exp()


@dataclass(frozen=True)
class TokenLoss:
    values: Tensor
    clipped: Tensor
    """Where the ratio has left its bounds in the direction that the advantage pushes."""


def _out_of_bounds(ratio: Tensor, advantages: Tensor, settings: LossSettings) -> Tensor:
    too_high = (advantages > 0) & (ratio > 1 + settings.clip_high)
    return too_high | ((advantages < 0) & (ratio < 1 - settings.clip_low))


def _bounded(ratio: Tensor, settings: LossSettings) -> Tensor:
    return ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)


def _clipped_surrogate(ratio: Tensor, advantages: Tensor, settings: LossSettings) -> TokenLoss:
    clipped = _out_of_bounds(ratio, advantages, settings)
    return TokenLoss(-advantages * torch.where(clipped, _bounded(ratio, settings), ratio), clipped)


def ppo(inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    """Clips each token's own ratio."""
    ratio = inputs.ratio
    if settings.dual_clip is not None:
        ratio = torch.where(inputs.advantages < 0, ratio.clamp(max=settings.dual_clip), ratio)
    return _clipped_surrogate(ratio, inputs.advantages, settings)


def gspo(inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    """Clips the row's geometric-mean ratio, so that a reply is kept or clipped whole."""
    log_ratio = inputs.log_ratio
    # The row's value with each token's own gradient.
    row_log_ratio = row_means(log_ratio.detach(), inputs.mask) + (log_ratio - log_ratio.detach())
    return _clipped_surrogate(row_log_ratio.clamp(max=10).exp(), inputs.advantages, settings)


def cispo(inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    """Clips the weight of a token's gradient and never removes it."""
    ratio = inputs.ratio.detach()
    values = -_bounded(ratio, settings) * inputs.advantages * inputs.logp
    return TokenLoss(values, _out_of_bounds(ratio, inputs.advantages, settings))


def sapo(inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    """Fades a token's gradient through a smooth gate, so nothing counts as clipped."""
    ratio = inputs.ratio
    tau = torch.full_like(ratio, settings.tau_neg)
    tau = tau.masked_fill(inputs.advantages > 0, settings.tau_pos)
    values = -inputs.advantages * 4 / tau * torch.sigmoid(tau * (ratio - 1))
    return TokenLoss(values, torch.zeros_like(inputs.mask))


LOSSES: dict[str, Callable[[LossInputs, LossSettings], TokenLoss]] = {
    "ppo": ppo,
    "gspo": gspo,
    "cispo": cispo,
    "sapo": sapo,
}


def _own(inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    with plugins.wrap_errors(f"{settings.name} failed"):
        values = plugins.load(settings.name)(inputs, settings)
    if not isinstance(values, Tensor) or values.shape != inputs.mask.shape:
        raise SettingsError(f"{settings.name} should give a tensor with a loss for each token.")
    return TokenLoss(values, _out_of_bounds(inputs.ratio, inputs.advantages, settings))


def sequence_mask(inputs: LossInputs, delta: float) -> Tensor:
    """The sequence mask, [rows, 1]: false for a bad reply that has already become less likely."""
    is_bad = row_means(inputs.advantages, inputs.mask) < 0
    return ~(is_bad & (-row_means(inputs.log_ratio.detach(), inputs.mask) > delta))


def policy_loss(inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    loss = LOSSES.get(settings.name, _own)(inputs, settings)
    counts = inputs.mask
    if settings.seq_mask_delta is not None:
        counts = counts & sequence_mask(inputs, settings.seq_mask_delta)
    return TokenLoss(masked(loss.values, counts), loss.clipped & inputs.mask)


def kl_estimate(logp: Tensor, ref_logp: Tensor, mask: Tensor, estimator: KlEstimator) -> Tensor:
    """Schulman's single-sample estimators of KL(policy || reference)."""
    gap = masked(logp - ref_logp, mask)
    if estimator == "k1":
        return gap
    if estimator == "k2":
        return gap.square() / 2
    reverse = (-gap).clamp(-20, 20)
    return (reverse.expm1() - reverse).clamp(max=10)


_ROUNDING = 1e-3


def importance_weights(log_ratio: Tensor, settings: CorrectionSettings) -> Tensor | None:
    """From the trainer's log-probabilities less the sampler's. None, if all weights are 1."""
    if settings.name == "none" or log_ratio.abs().max() < _ROUNDING:
        return None
    ratio, bound = log_ratio.exp(), settings.bound
    if settings.name == "truncate":
        return ratio.clamp(max=bound)
    return ratio.masked_fill((ratio > bound) | (ratio < 1 / bound), 0.0)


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
    totals: LossDenominators,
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
