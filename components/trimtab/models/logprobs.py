"""Computes per-token log-probabilities and entropies, on a prefix tree or on padded rows."""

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
"""The input of a rank that has no rows, since under ZeRO every rank must join every pass."""


class TokenLogprobs(NamedTuple):
    """Holds [rows, tokens] tensors over the trained tokens only, zero-padded on the right."""

    logp: Tensor
    entropy: Tensor
    mask: Tensor


class LogprobProvider(Protocol):
    """Computes log-probabilities without gradients, as a reference model must."""

    def compute_logprobs(self, rows: Sequence[Row], temperature: float = 1.0) -> TokenLogprobs: ...


class LogprobModel(torch.nn.Module):
    """Wraps a language model, to map rows of token ids to `TokenLogprobs`.

    It is a module so that an engine can wrap the whole computation. The attribute name `model` is
    part of the parameter keys in checkpoints.
    """

    def __init__(self, model: PreTrainedModel, use_tree: bool, tokens_per_pass: int) -> None:
        super().__init__()
        self.model = model
        self.use_tree = use_tree
        self.tokens_per_pass = tokens_per_pass
        self.ranks = SINGLE_PROCESS
        """The processes that share the work. Each is given all rows, and runs only a part."""
        self.revision = 0
        """A counter that an engine increments whenever it changes the weights."""

    def micro_batches(self, rows: Sequence[Row]) -> list[list[int]]:
        """Returns the row indices of this rank's micro-batches. Some may be empty."""
        pack = (
            prefix_packer([[row.ids[:-1]] for row in rows])
            if self.use_tree
            else lambda budget: list(pack_padded([len(row.ids) for row in rows], budget))
        )
        return partition_micro_batches(pack, self.tokens_per_pass, self.ranks.size)[self.ranks.rank]

    def head_parameters(self) -> list[torch.nn.Parameter]:
        """Returns the parameters that are read without calling their module, for ZeRO-3."""
        return [*self.model.get_output_embeddings().parameters()] if self.use_tree else []

    def forward(self, rows: Sequence[Row], temperature: float = 1.0) -> TokenLogprobs:
        """Runs one micro-batch, and returns [rows, tokens] tensors with gradients."""
        device = self.model.device
        positions = [row.trained_positions for row in rows]
        targets = [
            row.ids[at] for row, trained in zip(rows, positions, strict=True) for at in trained
        ]
        run = self._forward_tree if self.use_tree else self._forward_padded
        flat = run(rows, positions, torch.tensor(targets, device=device).long(), temperature)
        counts = torch.tensor([len(trained) for trained in positions], device=device)
        mask = torch.arange(int(counts.max()), device=device) < counts[:, None]
        logp, entropy = (each.new_zeros(mask.shape).masked_scatter(mask, each) for each in flat)
        return TokenLogprobs(logp, entropy, mask)

    @torch.no_grad()
    def compute_logprobs(self, rows: Sequence[Row], temperature: float = 1.0) -> TokenLogprobs:
        """Runs any number of rows without gradients, and returns [rows, tokens] on every rank."""
        local = []
        for batch in self.micro_batches(rows):
            output = self([rows[index] for index in batch] or DUMMY_ROWS, temperature)
            local += [(batch, TokenLogprobs(*(each.cpu() for each in output)))] if batch else []
        batches, parts = zip(*chain.from_iterable(self.ranks.gather(local)), strict=True)
        width = max(part.mask.shape[1] for part in parts)
        order, device = torch.from_numpy(np.concatenate(batches).argsort()), self.model.device

        def concatenate(tensors: Sequence[Tensor]) -> Tensor:
            padded = [pad(tensor, (0, width - tensor.shape[1])) for tensor in tensors]
            return torch.cat(padded)[order].to(device)

        return TokenLogprobs(*map(concatenate, zip(*parts, strict=True)))

    def _forward_padded(
        self, rows: Sequence[Row], positions: list[list[int]], targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        # Padding on the right needs no mask, since attention is causal.
        ids = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True)
        logits = self.model(input_ids=ids.to(self.model.device), use_cache=False).logits
        row_index = [index for index, trained in enumerate(positions) for _ in trained]
        before = [at - 1 for trained in positions for at in trained]
        logprobs = (logits[row_index, before].float() / temperature).log_softmax(dim=-1)
        entropy = -(logprobs.exp() * logprobs).sum(dim=-1)
        return logprobs.gather(1, targets[:, None])[:, 0], entropy

    def _run_tree(self, rows: Sequence[Row], positions: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Returns the hidden states, [nodes, hidden], and the node before each trained token."""
        tree = PrefixTree()
        predictors: list[int] = []
        for row, trained in zip(rows, positions, strict=True):
            path = tree.add(row.ids[:-1])
            predictors += [path[at - 1] for at in trained]
        hidden = run_tree(self.model, tree.take_new())
        return hidden, torch.tensor(predictors, device=hidden.device).long()

    def _forward_tree(
        self, rows: Sequence[Row], positions: list[list[int]], targets: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor]:
        hidden, predictors = self._run_tree(rows, positions)
        nodes, state_index = predictors.unique(return_inverse=True)
        head = self.model.get_output_embeddings()
        states = hidden.index_select(0, nodes)
        return chunked_logprobs(head, states, state_index, targets, temperature)


def rounding_error(model: PreTrainedModel) -> float:
    """Returns how far two correct computations of a log-probability may differ by rounding."""
    return 1e-3 if model.dtype == torch.float32 else 0.5


def enable_tree(model: PreTrainedModel) -> str | None:
    """Switches the model to tree attention, if a probe shows that it matches the padded path.

    Returns:
        None if it does, and otherwise the reason why the model stays on the padded path.
    """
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
        reason = None if agrees else "its log-probabilities differ on a tree"
    except Exception as error:  # An unsupported architecture can raise anything.
        reason = str(error) or type(error).__name__
    if reason:
        model.set_attn_implementation(original)
    return reason
