"""The critic: a copy of the language model with a scalar value head."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trimtab.episodes import Row
from trimtab.models.logprobs import LogprobModel


class Critic(LogprobModel):
    """Predicts values. It has the interface of a `LogprobModel`, so that any engine can train it.

    In its output, [rows, tokens], `logp` holds the value of the prefix before each trained token,
    and `entropy` is 0.
    """

    def __init__(self, body: LogprobModel) -> None:
        super().__init__(body.model, body.use_tree, body.tokens_per_pass)
        width = body.model.get_output_embeddings().in_features
        self.head = torch.nn.Linear(width, 1, device=body.model.device, dtype=body.model.dtype)
        self.ranks = body.ranks
        for parameter in self.head.parameters():  # Zeros need no seed.
            torch.nn.init.zeros_(parameter)

    def head_parameters(self) -> list[torch.nn.Parameter]:
        return []

    def _forward_padded(
        self, rows: Sequence[Row], positions: list[list[int]], targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        ids = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True)
        hidden = self.model.base_model(ids.to(self.model.device), use_cache=False).last_hidden_state
        row_index = [index for index, trained in enumerate(positions) for _ in trained]
        return self._values(hidden[row_index, [at - 1 for trained in positions for at in trained]])

    def _forward_tree(
        self, rows: Sequence[Row], positions: list[list[int]], targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        hidden, predictors = self._run_tree(rows, positions)
        return self._values(hidden.index_select(0, predictors))

    def _values(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        values = self.head(hidden).squeeze(-1).float()
        return values, torch.zeros_like(values)
