"""A copy of the model with a scalar head, which engines train as they would a policy."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from trimtab.episodes import Row
from trimtab.models.logprobs import LogprobModel


class Critic(LogprobModel):
    """In its scores, `logp` is the value of all that comes before each trained token."""

    def __init__(self, body: LogprobModel) -> None:
        super().__init__(body.model, body.use_tree, body.tokens_per_pass)
        width = body.model.get_output_embeddings().in_features
        self.head = torch.nn.Linear(width, 1, device=body.model.device, dtype=body.model.dtype)
        self.ranks = body.ranks
        for parameter in self.head.parameters():  # So that it starts alike in every run.
            torch.nn.init.zeros_(parameter)

    def head_parameters(self) -> list[torch.nn.Parameter]:
        return []

    def _score_padded(
        self, rows: Sequence[Row], positions: list[list[int]], targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        ids = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True)
        hidden = self.model.base_model(ids.to(self.model.device), use_cache=False).last_hidden_state
        which = [index for index, own in enumerate(positions) for _ in own]
        return self._values(hidden[which, [at - 1 for own in positions for at in own]])

    def _score_tree(
        self, rows: Sequence[Row], positions: list[list[int]], targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        hidden, predictors = self._run_tree(rows, positions)
        return self._values(hidden.index_select(0, predictors))

    def _values(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        values = self.head(hidden).squeeze(-1).float()
        return values, torch.zeros_like(values)
