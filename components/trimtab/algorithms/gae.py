"""Generalized advantage estimation and the critic's loss.

Every tensor is [rows, tokens]. Tokens outside `mask` are skipped, and get an advantage of 0.
"""

import torch
from torch import Tensor

from trimtab.algorithms.losses import masked


def gae(rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Returns unwhitened advantages. Adding `values` to them gives the critic's targets."""
    advantages = torch.zeros_like(values)
    next_value = next_advantage = values.new_zeros(len(values))
    for at in reversed(range(values.shape[1])):
        td_error = rewards[:, at] + gamma * next_value - values[:, at]
        next_advantage = torch.where(
            mask[:, at], td_error + gamma * lam * next_advantage, next_advantage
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
    """Runs GAE from turn to turn, and uses its returns as the rewards of GAE within each turn.

    `turn_ends` is true on each turn's last token. `turn_gamma` discounts between turns, and
    `gamma` between tokens.
    """
    turn_returns = masked(gae(rewards, values, turn_ends, turn_gamma, lam) + values, turn_ends)
    turn_index = turn_ends.cumsum(1) - turn_ends.long()
    advantages = torch.zeros_like(values)
    for turn in range(int(turn_ends.sum(1).max())):
        advantages += gae(turn_returns, values, mask & (turn_index == turn), gamma, lam)
    return advantages


def whiten(advantages: Tensor, mask: Tensor) -> Tensor:
    """Scales the advantages inside the mask to a mean of 0 and a variance of 1."""
    counted = advantages[mask]
    if len(counted) < 2:
        return torch.zeros_like(advantages)
    return masked((advantages - counted.mean()) / (counted.var() + 1e-8).sqrt(), mask)


def value_loss(values: Tensor, old_values: Tensor, targets: Tensor, clip: float) -> Tensor:
    """Returns PPO's clipped value loss for each token."""
    clipped = values.clamp(old_values - clip, old_values + clip)
    return torch.maximum((values - targets).square(), (clipped - targets).square()) / 2
