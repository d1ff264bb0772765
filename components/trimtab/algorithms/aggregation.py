"""Turns per-token values into one number, in a way that does not depend on how a batch is cut."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from trimtab.algorithms.settings import Aggregation


@dataclass(frozen=True)
class Totals:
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


def aggregate(values: Tensor, mask: Tensor, how: Aggregation, totals: Totals) -> Tensor:
    """These rows' part of the mini-batch's value. The parts of all micro-batches add up to it."""
    if how == "seq-mean-token-mean":
        return row_means(values, mask).sum() / max(totals.rows, 1)
    denominator = {
        "token-mean": totals.tokens,
        "seq-mean-token-sum": totals.rows,
        "seq-mean-token-sum-norm": totals.rows * totals.max_tokens,
    }[how]
    return masked(values, mask).sum() / max(denominator, 1)
