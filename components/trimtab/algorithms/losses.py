"""Policy losses and KL estimators, per token. Every tensor is [rows, tokens]."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from trimtab import user_code
from trimtab.algorithms.aggregation import masked, row_means
from trimtab.algorithms.settings import KlEstimator, LossSettings
from trimtab.errors import SettingsError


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
    with user_code.explaining(f"{settings.name} failed"):
        values = user_code.load(settings.name)(inputs, settings)
    if not isinstance(values, Tensor) or values.shape != inputs.mask.shape:
        raise SettingsError(f"{settings.name} should give a tensor with a loss for each token.")
    return TokenLoss(values, _out_of_bounds(inputs.ratio, inputs.advantages, settings))


def kept_rows(inputs: LossInputs, delta: float) -> Tensor:
    """The sequence mask, [rows, 1]: false for a bad reply that has already become less likely."""
    is_bad = row_means(inputs.advantages, inputs.mask) < 0
    return ~(is_bad & (-row_means(inputs.log_ratio.detach(), inputs.mask) > delta))


def policy_loss(inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    loss = LOSSES.get(settings.name, _own)(inputs, settings)
    counts = inputs.mask
    if settings.seq_mask_delta is not None:
        counts = counts & kept_rows(inputs, settings.seq_mask_delta)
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
