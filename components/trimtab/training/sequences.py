"""The sequences that a loss sees: each a turn, or all the turns of an episode.

An episode is scored turn by turn, each after the very prompt that it was sampled from, and the
scores are then joined. Where the turns extend each other, the prefix tree computes them as one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from trimtab.episodes import Row
from trimtab.policy.scoring import Scorer, Scores
from trimtab.policy.tree import deal, prefix_packer


@dataclass(frozen=True)
class Sequences:
    turns: list[list[Row]]
    """The rows of each sequence."""

    def __len__(self) -> int:
        return len(self.turns)

    def pick(self, indices: Sequence[int]) -> "Sequences":
        return Sequences([self.turns[index] for index in indices])

    @property
    def rows(self) -> list[Row]:
        return [row for own in self.turns for row in own]

    def score(
        self, scoring: Callable[[Sequence[Row], float], Scores], temperature: float
    ) -> Scores:
        """[sequences, tokens], over the trained tokens only."""
        scores = scoring(rows := self.rows, temperature)
        if len(rows) == len(self):
            return scores
        mask = self._mask(scores.mask.device)
        logp, entropy = (
            each.new_zeros(mask.shape).masked_scatter(mask, each[scores.mask])
            for each in scores[:2]
        )
        return Scores(logp, entropy, mask)

    def turn_ends(self) -> Tensor:
        """[sequences, tokens]: true on each turn's last trained token."""
        ends = torch.zeros_like(self._mask(torch.device("cpu")))
        for index, own in enumerate(self.turns):
            ends[index, torch.tensor([sum(row.mask) for row in own]).cumsum(0) - 1] = True
        return ends

    def micro_batches(self, scorer: Scorer) -> list[list[int]]:
        """This rank's. No sequence is split, since a loss may take its mean."""
        if len(rows := self.rows) == len(self):
            return scorer.micro_batches(rows)
        units = [[row.ids for row in own] for own in self.turns]
        pack, ranks = prefix_packer(units, shares=scorer.use_tree), scorer.ranks
        return deal(pack, scorer.tokens_per_pass, ranks.size)[ranks.rank]

    def _mask(self, device: torch.device) -> Tensor:
        counts = torch.tensor(
            [sum(sum(row.mask) for row in own) for own in self.turns], device=device
        )
        return torch.arange(int(counts.max()), device=device) < counts[:, None]
