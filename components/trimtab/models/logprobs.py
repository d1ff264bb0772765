"""Log-probabilities and entropies of rows, by the prefix tree or by the plain padded path."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from trimtab.episodes import Row
from trimtab.models.kernels.chunked_logprobs import chunked_logprobs
from trimtab.models.kernels.tree_attention import TREE_ATTENTION, run_tree
from trimtab.models.prefix_tree import (
    PrefixTree,
    pack_padded,
    partition_micro_batches,
    prefix_packer,
)
from trimtab.utils.distributed import SINGLE_PROCESS

DUMMY_ROWS = [Row.of_turn((0,), (0,))]
"""What a rank with nothing to do runs, since under ZeRO every pass needs all ranks."""


class TokenLogprobs(NamedTuple):
    """[rows, tokens], over each row's trained tokens only, padded with zeros on the right."""

    logp: Tensor
    entropy: Tensor
    mask: Tensor


class LogprobProvider(Protocol):
    def compute_logprobs(self, rows: Sequence[Row], temperature: float = 1.0) -> TokenLogprobs: ...


class LogprobModel(torch.nn.Module):
    """A module, so that an engine can wrap the whole computation."""

    def __init__(self, model: PreTrainedModel, use_tree: bool, tokens_per_pass: int) -> None:
        super().__init__()
        self.model = model
        self.use_tree = use_tree
        self.tokens_per_pass = tokens_per_pass
        self.ranks = SINGLE_PROCESS
        """Who shares the work. All are given all rows."""
        self.revision = 0
        """Goes up whenever an engine changes the weights."""

    def micro_batches(self, rows: Sequence[Row]) -> list[list[int]]:
        """The indices of the rows that go through this rank's model together. Some may be empty."""
        pack = (
            prefix_packer([[row.ids[:-1]] for row in rows])
            if self.use_tree
            else lambda budget: list(pack_padded([len(row.ids) for row in rows], budget))
        )
        return partition_micro_batches(pack, self.tokens_per_pass, self.ranks.size)[self.ranks.rank]

    def head_parameters(self) -> list[torch.nn.Parameter]:
        """Those that the tree path reads without calling their module."""
        return [*self.model.get_output_embeddings().parameters()] if self.use_tree else []

    def forward(self, rows: Sequence[Row], temperature: float = 1.0) -> TokenLogprobs:
        device = self.model.device
        positions = [row.trained_positions for row in rows]
        targets = [row.ids[at] for row, own in zip(rows, positions, strict=True) for at in own]
        score = self._score_tree if self.use_tree else self._score_padded
        flat = score(rows, positions, torch.tensor(targets, device=device).long(), temperature)
        counts = torch.tensor([len(own) for own in positions], device=device)
        mask = torch.arange(int(counts.max()), device=device) < counts[:, None]
        logp, entropy = (each.new_zeros(mask.shape).masked_scatter(mask, each) for each in flat)
        return TokenLogprobs(logp, entropy, mask)

    @torch.no_grad()
    def compute_logprobs(self, rows: Sequence[Row], temperature: float = 1.0) -> TokenLogprobs:
        """The scores of any number of rows, in their order and without gradients."""
        own = []
        for batch in self.micro_batches(rows):
            scores = self([rows[index] for index in batch] or DUMMY_ROWS, temperature)
            own += [(batch, TokenLogprobs(*(each.cpu() for each in scores)))] if batch else []
        batches, parts = zip(*chain.from_iterable(self.ranks.gather(own)), strict=True)
        width = max(part.mask.shape[1] for part in parts)
        order, device = torch.from_numpy(np.concatenate(batches).argsort()), self.model.device
        return TokenLogprobs(
            *(
                torch.cat([pad(each, (0, width - each.shape[1])) for each in field])[order].to(
                    device
                )
                for field in zip(*parts, strict=True)
            )
        )

    def _score_padded(
        self, rows: Sequence[Row], positions: list[list[int]], targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        # Padding on the right needs no mask: no real token looks ahead at it.
        ids = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True)
        logits = self.model(input_ids=ids.to(self.model.device), use_cache=False).logits
        which = [index for index, own in enumerate(positions) for _ in own]
        before = [at - 1 for own in positions for at in own]
        logprobs = (logits[which, before].float() / temperature).log_softmax(dim=-1)
        entropy = -(logprobs.exp() * logprobs).sum(dim=-1)
        return logprobs.gather(1, targets[:, None])[:, 0], entropy

    def _run_tree(self, rows: Sequence[Row], positions: list[list[int]]) -> tuple[Tensor, Tensor]:
        """The state of every node, and the node that predicts each trained token."""
        tree = PrefixTree()
        predictors: list[int] = []
        for row, own in zip(rows, positions, strict=True):
            path = tree.add(row.ids[:-1])
            predictors += [path[at - 1] for at in own]
        hidden = run_tree(self.model, tree.take_new())
        return hidden, torch.tensor(predictors, device=hidden.device).long()

    def _score_tree(
        self, rows: Sequence[Row], positions: list[list[int]], targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        hidden, predictors = self._run_tree(rows, positions)
        nodes, which = predictors.unique(return_inverse=True)
        head = self.model.get_output_embeddings()
        return chunked_logprobs(head, hidden.index_select(0, nodes), which, targets, temperature)


def rounding_error(model: PreTrainedModel) -> float:
    """How far two right computations of a log-probability may differ."""
    return 1e-3 if model.dtype == torch.float32 else 0.5


def enable_tree(model: PreTrainedModel) -> str | None:
    """Switches the model to tree attention, or says why a probe found that it cannot take it."""
    config = model.config.get_text_config()
    if set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        return "not all of its layers use full attention"
    original = model.config._attn_implementation
    rows = [Row.of_turn((5, 6, 7), reply) for reply in ((8, 9, 10), (8, 11, 12), (13, 14, 15))]
    expected = LogprobModel(model, False, 64).compute_logprobs(rows).logp
    try:
        model.set_attn_implementation(TREE_ATTENTION)
        found = LogprobModel(model, True, 64).compute_logprobs(rows).logp
        agrees = torch.allclose(found, expected, atol=rounding_error(model))
        obstacle = None if agrees else "its log-probabilities differ on a tree"
    except Exception as error:  # An architecture can refuse in any way; all mean the same here.
        obstacle = str(error) or type(error).__name__
    if obstacle:
        model.set_attn_implementation(original)
    return obstacle
