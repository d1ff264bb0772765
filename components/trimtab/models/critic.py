"""The critic: a copy of the language model with a scalar value head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trimtab.episodes import Row
from trimtab.models.devices import to_device
from trimtab.models.logprobs import Indices, LogprobModel


class Critic(LogprobModel):
    """Predicts values. It has the interface of a `LogprobModel`, so that any engine can train it.

    In its output, [rows, tokens], `logp` holds the value of the prefix before each trained token,
    and `entropy` is 0.
    """

    def __init__(self, body: LogprobModel) -> None:
        super().__init__(body.model, body.use_tree, body.tokens_per_pass)
        width = body.model.get_output_embeddings().in_features
        self.head = torch.nn.Linear(width, 1, device=body.model.device, dtype=body.model.dtype)
        self.ranks, self.callback = body.ranks, body.callback
        self.use_flex, self.compile_layers = body.use_flex, body.compile_layers
        for parameter in self.head.parameters():  # Zeros need no seed.
            torch.nn.init.zeros_(parameter)

    def head_parameters(self) -> list[torch.nn.Parameter]:
        return []

    def _score(
        self, rows: Sequence[Row], positions: list[Indices], targets: Indices, temperature: float
    ) -> tuple[Tensor, Tensor]:
        hidden, predictors = self._hidden_states(rows, positions)
        states = hidden.index_select(0, to_device(predictors, hidden.device))
        values = self.head(states).squeeze(-1).float()
        return values, torch.zeros_like(values)
