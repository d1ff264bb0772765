"""Importance weights, for tokens that a stale or inexact copy of the policy sampled."""

from torch import Tensor

from trimtab.algorithms.settings import CorrectionSettings

_ROUNDING = 1e-3


def importance_weights(log_ratio: Tensor, settings: CorrectionSettings) -> Tensor | None:
    """From the trainer's log-probabilities less the sampler's. None, if all weights are 1."""
    if settings.name == "none" or log_ratio.abs().max() < _ROUNDING:
        return None
    ratio, bound = log_ratio.exp(), settings.bound
    if settings.name == "truncate":
        return ratio.clamp(max=bound)
    return ratio.masked_fill((ratio > bound) | (ratio < 1 / bound), 0.0)
