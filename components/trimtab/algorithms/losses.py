"""Policy losses, KL estimators and their aggregation into one objective.

Unless its docstring says otherwise, a tensor is [rows, tokens]. A row is a turn or, with
`unit: trajectory`, an episode. It holds only the trained reply tokens, padded on the right.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self
from warnings import warn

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
    """Holds the counts of a whole mini-batch, by which each of its micro-batches divides."""

    rows: int
    tokens: int
    max_tokens: int
    """The most tokens that a row may have."""

    @classmethod
    def of(cls, mask: Tensor, max_tokens: int) -> Self:
        return cls(int(mask.any(dim=1).sum()), int(mask.sum()), max_tokens)


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """Returns `values` with 0 outside the mask, even where they are not finite."""
    return torch.where(mask, values, 0.0)


def row_means(values: Tensor, mask: Tensor) -> Tensor:
    """Returns each row's mean inside the mask, [rows, 1]. An empty row gives 0."""
    return masked(values, mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)


def aggregate(
    values: Tensor, mask: Tensor, mode: Aggregation, denominators: LossDenominators
) -> Tensor:
    """Reduces a micro-batch to a scalar. The scalars of a mini-batch add up to its value."""
    if mode == "seq-mean-token-mean":
        return row_means(values, mask).sum() / max(denominators.rows, 1)
    denominator = {
        "token-mean": denominators.tokens,
        "seq-mean-token-sum": denominators.rows,
        "seq-mean-token-sum-norm": denominators.rows * denominators.max_tokens,
    }[mode]
    return masked(values, mask).sum() / max(denominator, 1)


@dataclass(frozen=True)
class LossInputs:
    """Holds what a policy loss receives for one micro-batch.

    Every tensor is [rows, tokens]. A row is a turn or, with `unit: trajectory`, an episode. It
    holds only the trained reply tokens, padded on the right. Log-probabilities and entropies are
    in nats, at `rollout.temperature`.

    Attributes:
        logp: The policy's log-probability of each token. It has a gradient.
        old_logp: The same before this iteration's first optimizer step, without a gradient.
        advantages: Each token's advantage. Without a critic it is constant along a row.
        mask: A boolean tensor that is true on real tokens and false on padding.
        ref_logp: The reference model's log-probability of each token, without a gradient.
        entropy: The entropy of the policy's distribution at each token. It has a gradient.

    The trainer always sets `entropy`. It sets `ref_logp` unless `rl.diagnostics.kl_reference` is
    false. A test may leave out either, for a loss that does not read it.
    """

    logp: Tensor
    old_logp: Tensor
    advantages: Tensor
    mask: Tensor
    ref_logp: Tensor | None = None
    entropy: Tensor | None = None

    @property
    def log_ratio(self) -> Tensor:
        """Returns `logp - old_logp`, with 0 on padding."""
        return masked(self.logp - self.old_logp, self.mask)

    @property
    def ratio(self) -> Tensor:
        """Returns the importance ratio, with 1 on padding. Its logarithm is clamped to ±20."""
        return self.log_ratio.clamp(-20, 20).exp()


@dataclass(frozen=True)
class TokenLoss:
    """Holds a policy loss for each token, before aggregation."""

    values: Tensor
    clipped: Tensor
    """True where the ratio has left its bounds in the direction that the advantage favours."""


def _clip(ratio: Tensor, inputs: LossInputs, settings: LossSettings) -> Tensor:
    if not settings.clip_by_length:
        return ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    # The mean of n independent log-ratios varies less than one of them, by the square root of n.
    scale = inputs.mask.sum(1, keepdim=True).clamp(min=1).to(ratio.dtype).rsqrt()
    return ratio.clamp(1 - settings.clip_low * scale, 1 + settings.clip_high * scale)


def _out_of_bounds(ratio: Tensor, inputs: LossInputs, settings: LossSettings) -> Tensor:
    bounded, advantages = _clip(ratio, inputs, settings), inputs.advantages
    return ((advantages > 0) & (ratio > bounded)) | ((advantages < 0) & (ratio < bounded))


def _clipped_surrogate(ratio: Tensor, inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    clipped = _out_of_bounds(ratio, inputs, settings)
    ratio = torch.where(clipped, _clip(ratio, inputs, settings), ratio)
    return TokenLoss(-inputs.advantages * ratio, clipped)


def ppo(inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    """Computes PPO's loss, which clips each token's own ratio."""
    ratio = inputs.ratio
    if settings.dual_clip is not None:
        ratio = torch.where(inputs.advantages < 0, ratio.clamp(max=settings.dual_clip), ratio)
    return _clipped_surrogate(ratio, inputs, settings)


def gspo(inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    """Computes GSPO's loss, which clips the geometric mean of a row's ratios."""
    log_ratio = inputs.log_ratio
    # This has the row's mean as its value, and each token's own gradient.
    row_log_ratio = row_means(log_ratio.detach(), inputs.mask) + (log_ratio - log_ratio.detach())
    return _clipped_surrogate(row_log_ratio.clamp(max=10).exp(), inputs, settings)


def cispo(inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    """Computes CISPO's loss, which clips a token's weight and never removes its gradient."""
    ratio = inputs.ratio.detach()
    values = -_clip(ratio, inputs, settings) * inputs.advantages * inputs.logp
    return TokenLoss(values, _out_of_bounds(ratio, inputs, settings))


def sapo(inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    """Computes SAPO's loss, which uses a sigmoid of the ratio, so no token counts as clipped."""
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


def _custom_loss(inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    with plugins.wrap_errors(f"{settings.name} failed"):
        values = plugins.load(settings.name)(inputs, settings)
    if not isinstance(values, Tensor) or values.shape != inputs.mask.shape:
        found = list(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise SettingsError(
            f"{settings.name} should give a tensor with a loss for each token, "
            f"of shape {list(inputs.mask.shape)}, but gave {found}."
        )
    if inputs.logp.requires_grad and not values.requires_grad:
        warn(f"{settings.name} has no gradient. Compute it from inputs.logp.", stacklevel=1)
    return TokenLoss(values, _out_of_bounds(inputs.ratio, inputs, settings))


def sequence_mask(inputs: LossInputs, delta: float) -> Tensor:
    """Returns which rows stay in the loss, [rows, 1].

    A row is dropped if its advantage is negative and its mean log-probability has already fallen
    by more than `delta`.
    """
    is_negative = row_means(inputs.advantages, inputs.mask) < 0
    return ~(is_negative & (-row_means(inputs.log_ratio.detach(), inputs.mask) > delta))


def policy_loss(inputs: LossInputs, settings: LossSettings) -> TokenLoss:
    """Runs the loss that `settings.name` names, and zeroes padding and sequence-masked rows."""
    loss = LOSSES.get(settings.name, _custom_loss)(inputs, settings)
    keep = inputs.mask
    if settings.seq_mask_delta is not None:
        keep = keep & sequence_mask(inputs, settings.seq_mask_delta)
    return TokenLoss(masked(loss.values, keep), loss.clipped & inputs.mask)


def kl_estimate(logp: Tensor, ref_logp: Tensor, mask: Tensor, estimator: KlEstimator) -> Tensor:
    """Estimates KL(policy || reference) at each token, by Schulman's k1, k2 or k3."""
    gap = masked(logp - ref_logp, mask)
    if estimator == "k1":
        return gap
    if estimator == "k2":
        return gap.square() / 2
    reverse = (-gap).clamp(-20, 20)
    return (reverse.expm1() - reverse).clamp(max=10)


def update_kl(logp: Tensor, old_logp: Tensor, mask: Tensor) -> float:
    """Measures how far an update moved the policy, for `learning_rate: auto`.

    It is the k2 estimate of the KL divergence, summed over all tokens, and divided by the sum of
    the square roots of the rows' lengths. So a longer reply may move more, but less for each token.
    Log-ratios are clamped to ±1, since otherwise a few unlikely tokens would decide the result.
    """
    log_ratio = masked(logp - old_logp, mask).clamp(-1, 1)
    return float(log_ratio.square().sum() / 2 / mask.sum(1).sqrt().sum())


_ROUNDING = 1e-3


def importance_weights(log_ratio: Tensor, settings: CorrectionSettings) -> Tensor | None:
    """Returns the weights that correct for a sampler that differs from the old policy.

    Args:
        log_ratio: The old policy's log-probabilities minus the sampler's.
        settings: Says whether large weights are truncated or masked.

    Returns:
        A weight for each token, or None if the correction is off or the gap is only rounding.
    """
    if settings.name == "none" or log_ratio.abs().max() < _ROUNDING:
        return None
    return bounded_ratio(log_ratio, settings)


def bounded_ratio(log_ratio: Tensor, settings: CorrectionSettings) -> Tensor:
    """Returns the ratio, truncated or masked at `settings.bound`."""
    ratio, bound = log_ratio.exp(), settings.bound
    if settings.name == "truncate":
        return ratio.clamp(max=bound)
    return ratio.masked_fill((ratio > bound) | (ratio < 1 / bound), 0.0)


@dataclass(frozen=True)
class Objective:
    """Holds one micro-batch's part of the total loss and of each term, as scalars."""

    loss: Tensor
    policy_loss: Tensor
    kl: Tensor
    entropy: Tensor
    clipped: Tensor
    """Which tokens were clipped, [rows, tokens]."""


def objective(
    inputs: LossInputs,
    method: MethodSettings,
    denominators: LossDenominators,
    weights: Tensor | None = None,
) -> Objective:
    """Computes the total loss: the policy loss, plus the KL term, minus the entropy bonus.

    Args:
        inputs: One micro-batch, with `entropy` set. Without `ref_logp`, the KL term is 0.
        method: The loss, its aggregation and the coefficients.
        denominators: The counts of the whole mini-batch.
        weights: The `importance_weights`, which multiply the policy term only.
    """
    ref_logp = inputs.logp.detach() if inputs.ref_logp is None else inputs.ref_logp
    entropy = inputs.entropy
    assert entropy is not None
    per_token = policy_loss(inputs, method.loss)
    weighted = per_token.values if weights is None else weights * per_token.values
    divergence = kl_estimate(inputs.logp, ref_logp, inputs.mask, method.kl.estimator)
    policy, kl, bonus = (
        aggregate(term, inputs.mask, method.loss.aggregation, denominators)
        for term in (weighted, divergence, entropy)
    )
    kl_coef = method.kl.coef if method.kl.placement == "loss" else 0.0
    loss = policy + kl_coef * kl - method.entropy_coef * bonus
    return Objective(loss, policy, kl, bonus, per_token.clipped)
