"""Credit from a critic. Every tensor is [rows, tokens], and masked tokens are stepped over."""

import torch
from torch import Tensor

from trimtab.algorithms.losses import masked


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Advantages, not yet whitened. With the values added, they are the critic's targets."""
    advantages = torch.zeros_like(values)
    next_value = next_advantage = values.new_zeros(len(values))
    for at in reversed(range(values.shape[1])):
        error = rewards[:, at] + gamma * next_value - values[:, at]
        next_advantage = torch.where(
            mask[:, at], error + gamma * lam * next_advantage, next_advantage
        )
        next_value = torch.where(mask[:, at], values[:, at], next_value)
        advantages[:, at] = next_advantage
    return masked(advantages, mask)


def bilevel_gae(
    rewards: Tensor,
    values: Tensor,
    mask: Tensor,
    turn_ends: Tensor,
    gamma: float,
    lam: float,
    turn_gamma: float,
) -> Tensor:
    """GAE from turn to turn, whose targets are then the rewards of GAE within each turn."""
    worth = masked(gae(rewards, values, turn_ends, turn_gamma, lam) + values, turn_ends)
    turn_of = turn_ends.cumsum(1) - turn_ends.long()
    advantages = torch.zeros_like(values)
    for turn in range(int(turn_ends.sum(1).max())):
        advantages += gae(worth, values, mask & (turn_of == turn), gamma, lam)
    return advantages


def whiten(advantages: Tensor, mask: Tensor) -> Tensor:
    counted = advantages[mask]
    if len(counted) < 2:
        return torch.zeros_like(advantages)
    return masked((advantages - counted.mean()) / (counted.var() + 1e-8).sqrt(), mask)


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """Per token. A value gains nothing by moving more than `clip` from where it was."""
    bounded = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - targets).square(), (bounded - targets).square()) / 2
