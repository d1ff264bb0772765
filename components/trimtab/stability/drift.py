"""Where an update moves the policy: ARLArena's out-of-bounds shares and its eight buckets."""

from dataclasses import dataclass, field
from itertools import product
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trimtab.algorithms.aggregation import row_means
from trimtab.algorithms.losses import LossInputs, kl_estimate

_LOW, _HIGH = 0.8, 1.2
_BUCKETS = [
    f"kl_share/{sign}_{ratio}_{entropy}"
    for sign, ratio, entropy in product(("neg", "pos"), ("fell", "rose"), ("sure", "unsure"))
]


@dataclass(frozen=True)
class Drift:
    """Sums, so that those of micro-batches add up."""

    tokens: int = 0
    too_low: int = 0
    too_high: int = 0
    kl_by_bucket: NDArray[np.float64] = field(default_factory=lambda: np.zeros(len(_BUCKETS)))

    @classmethod
    @torch.no_grad()
    def of(cls, inputs: LossInputs, ref_logp: Tensor, entropy: Tensor, high_entropy: float) -> Self:
        mask, ratio, advantages = inputs.mask, inputs.ratio, inputs.advantages
        bucket = (
            4 * (row_means(advantages, mask) > 0)
            + 2 * (row_means(inputs.log_ratio, mask) > 0)
            + (row_means(entropy, mask) > high_entropy)
        )
        kl = row_means(kl_estimate(inputs.logp, ref_logp, mask, "k3"), mask)
        sums = np.bincount(bucket.flatten().tolist(), kl.flatten().tolist(), len(_BUCKETS))
        return cls(
            tokens=int(mask.sum()),
            too_low=int((mask & (advantages < 0) & (ratio < _LOW)).sum()),
            too_high=int((mask & (advantages > 0) & (ratio > _HIGH)).sum()),
            kl_by_bucket=sums.astype(np.float64),
        )

    def __add__(self, other: "Drift") -> "Drift":
        return Drift(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def metrics(self) -> dict[str, float]:
        shares = self.kl_by_bucket / (self.kl_by_bucket.sum() or 1.0)
        return {
            "out_of_bounds_low": self.too_low / max(self.tokens, 1),
            "out_of_bounds_high": self.too_high / max(self.tokens, 1),
            **dict(zip(_BUCKETS, shares.tolist(), strict=True)),
        }
