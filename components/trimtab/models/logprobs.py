"""Computes per-token log-probabilities and entropies, on a prefix tree or on padded rows."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.episodes import Row, has_images
from trimtab.errors import SettingsError
from trimtab.models.devices import to_device
from trimtab.models.inputs import Inputs, run_body
from trimtab.models.kernels.chunked_logprobs import OutputHead, ban_tokens, chunked_logprobs
from trimtab.models.kernels.flex_attention import FlexTreeAttention, pad_to_blocks
from trimtab.models.kernels.tree_attention import run_tree
from trimtab.models.prefix_tree import (
    Branch,
    PrefixTree,
    pack_padded,
    partition_micro_batches,
    prefix_packer,
)
from trimtab.models.processor import banned_ids
from trimtab.models.vision import plain_image, vision_of
from trimtab.utils.distributed import SINGLE_PROCESS

DUMMY_ROWS = [Row.of_turn((0,), (0,))]
"""The input of a rank that has no rows, since under ZeRO every rank must join every pass."""
MEMORY_ADVICE = (
    "Try compute.precision, zero, offload or activation_checkpointing, more processes, or lora."
)
_MIN_TOKENS_PER_PASS = 128

Result = TypeVar("Result")
Indices = NDArray[np.int64]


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
        self.use_chunked_head = use_tree
        """Whether `chunked_logprobs` replaces the model's own logits. A tree needs that."""
        self.use_flex = False
        """Whether a tree uses FlexAttention and a compiled head, in place of the reference path."""
        self.compile_layers = False
        """Whether the layers around FlexAttention are compiled too."""
        self.ranks = SINGLE_PROCESS
        """The processes that share the work. Each is given all rows, and runs only a part."""
        self.callback: Callback = NO_CALLBACK
        """Is told when a slower path or a smaller pass must be taken."""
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
        return [*self.model.get_output_embeddings().parameters()] if self.use_chunked_head else []

    def forward(self, rows: Sequence[Row], temperature: float = 1.0) -> TokenLogprobs:
        """Runs one micro-batch, and returns [rows, tokens] tensors with gradients.

        It reads nothing back from the device, so the host can prepare the next one meanwhile.
        """
        positions = [np.array(row.trained_positions, np.int64) for row in rows]
        targets = [row.ids[at] for row, own in zip(rows, positions, strict=True) for at in own]
        logp, entropy = self._score(rows, positions, np.array(targets, np.int64), temperature)
        return pad_rows(logp, entropy, [len(own) for own in positions])

    @torch.no_grad()
    def compute_logprobs(self, rows: Sequence[Row], temperature: float = 1.0) -> TokenLogprobs:
        """Runs any number of rows without gradients, and returns [rows, tokens] on every rank."""

        def run_passes() -> list[tuple[list[int], TokenLogprobs]]:
            return [
                (batch, self([rows[index] for index in batch] or DUMMY_ROWS, temperature))
                for batch in self.micro_batches(rows)
            ]

        local = [
            (batch, TokenLogprobs(*(each.cpu() for each in output)))
            for batch, output in self.shrinking_passes(run_passes, can_repeat=not is_sharded(self))
            if batch
        ]
        batches, parts = zip(*chain.from_iterable(self.ranks.gather(local)), strict=True)
        width = max(part.mask.shape[1] for part in parts)
        order, device = torch.from_numpy(np.concatenate(batches).argsort()), self.model.device

        def concatenate(tensors: Sequence[Tensor]) -> Tensor:
            padded = [pad(tensor, (0, width - tensor.shape[1])) for tensor in tensors]
            return torch.cat(padded)[order].to(device)

        return TokenLogprobs(*map(concatenate, zip(*parts, strict=True)))

    def shrinking_passes(
        self,
        run_passes: Callable[[], Result],
        can_repeat: bool = True,
        undo: Callable[[], None] = lambda: None,
    ) -> Result:
        """Calls `run_passes`, again with half the `tokens_per_pass` if any rank runs out of memory.

        Args:
            run_passes: Runs this rank's micro-batches.
            can_repeat: False if the ranks communicate within a pass, so that none can stop early.
            undo: Discards what an abandoned call has accumulated.
        """
        # Each rank sized its passes by its own free memory, but all must cut the rows alike.
        self.tokens_per_pass = min(self.ranks.gather(self.tokens_per_pass))
        while True:
            results = []
            try:
                results.append(run_passes())
            except torch.OutOfMemoryError as error:
                if not can_repeat:
                    advice = f"Lower compute.tokens_per_pass from {self.tokens_per_pass:,}."
                    raise SettingsError(f"The GPU ran out of memory. {advice}") from error
            if not can_repeat or all(self.ranks.gather(bool(results))):
                return results[0]
            if self.tokens_per_pass <= _MIN_TOKENS_PER_PASS:
                raise SettingsError(f"The GPU ran out of memory on a single row. {MEMORY_ADVICE}")
            undo()
            self.tokens_per_pass //= 2
            self.callback.on_message(
                f"The GPU ran out of memory. The batch starts again, and passes now hold "
                f"{self.tokens_per_pass:,} tokens (compute.tokens_per_pass)."
            )

    def _score(
        self, rows: Sequence[Row], positions: list[Indices], targets: Indices, temperature: float
    ) -> tuple[Tensor, Tensor]:
        """Returns the log-probability and the entropy at each trained token, both [targets]."""
        device = self.model.device
        if not self.use_chunked_head:
            logprobs = (self._all_logits(rows, positions).float() / temperature).log_softmax(dim=-1)
            entropy = -(logprobs.exp() * logprobs).sum(dim=-1)
            return logprobs.gather(1, to_device(targets, device)[:, None])[:, 0], entropy
        hidden, predictors = self._hidden_states(rows, positions)
        distinct, state_index = np.unique(predictors, return_inverse=True)
        states, head = (
            hidden.index_select(0, to_device(distinct, device)),
            OutputHead.of(self.model),
        )
        return chunked_logprobs(head, states, state_index, targets, temperature, self.use_flex)

    def _all_logits(self, rows: Sequence[Row], positions: list[Indices]) -> Tensor:
        """Returns the logits before each trained token, [targets, vocabulary]."""
        model, device = self.model, self.model.device
        if vision_of(model):  # Its own forward pass would encode every copy of a picture.
            hidden, predictors = self._hidden_states(rows, positions)
            states = hidden.index_select(0, to_device(predictors, device))
            return ban_tokens(model.get_output_embeddings()(states), banned_ids(model.config))
        inputs, predictors = _pad(rows, positions, device)
        logits: Tensor = model(input_ids=inputs.tokens, use_cache=False).logits
        return logits.flatten(0, 1).index_select(0, to_device(predictors, device))

    def _picture_row(self, rows: Sequence[Row]) -> Row | None:
        """Returns an untrained row with a picture, if this pass must run the tower and has none.

        Under ZeRO, all ranks must gather the same weights and reduce the same gradients.
        """
        if self.ranks.size == 1 or not (vision := vision_of(self.model)):
            return None
        is_needed = is_sharded(self) or (vision.key is None and torch.is_grad_enabled())
        if not is_needed or any(has_images(row.ids) for row in rows):
            return None
        return Row.of_turn((*vision.processor.tokens(plain_image()), 0), ())

    def _hidden_states(
        self, rows: Sequence[Row], positions: list[Indices]
    ) -> tuple[Tensor, Indices]:
        """Returns the hidden states, [states, hidden], and the one before each trained token."""
        if added := self._picture_row(rows):
            rows, positions = [*rows, added], [*positions, np.empty(0, np.int64)]
        if not self.use_tree:
            inputs, predictors = _pad(rows, positions, self.model.device)
            if inputs.slots:
                return run_body(self.model, inputs, use_cache=False).flatten(0, 1), predictors
            body = self.model.base_model(inputs.tokens, use_cache=False)
            return body.last_hidden_state.flatten(0, 1), predictors
        tree, by_row = PrefixTree(), {}
        # Sorted rows number the nodes depth first, which FlexAttention's mask needs.
        for index in sorted(range(len(rows)), key=lambda index: rows[index].ids[:-1]):
            path = tree.add(rows[index].ids[:-1])
            by_row[index] = [path[at] for at in (positions[index] - 1).tolist()]
        predictors = np.array([node for at in range(len(rows)) for node in by_row[at]], np.int64)
        if not self.use_flex:
            return run_tree(self.model, tree.take_new()), predictors
        planner = partial(FlexTreeAttention, window=sliding_window(self.model))
        branches = pad_to_blocks(tree.take_new())
        return run_tree(self.model, branches, None, planner, self.compile_layers), predictors


def _pad(
    rows: Sequence[Row], positions: list[Indices], device: torch.device
) -> tuple[Inputs, Indices]:
    """Returns inputs of [rows, length], and the flat index of the one before each trained token."""
    # Padding on the right needs no mask, since the model is causal.
    path = np.arange(length := max(len(row.ids) for row in rows))
    padded = [Branch(path, row.ids + (0,) * (length - len(row.ids))) for row in rows]
    before = [index * length + own - 1 for index, own in enumerate(positions)]
    return Inputs.of(padded, device, len(rows)), np.concatenate(before)


def mask_of(counts: Sequence[int]) -> NDArray[np.bool_]:
    """Returns a mask, [rows, tokens], that is true on the first `counts[row]` tokens of a row."""
    return np.arange(max(counts)) < np.array(counts)[:, None]


def pad_rows(logp: Tensor, entropy: Tensor, counts: Sequence[int]) -> TokenLogprobs:
    """Cuts two tensors of shape [sum(counts)] into rows of these lengths."""
    mask = mask_of(counts)
    index = to_device(np.flatnonzero(mask), logp.device)
    logp, entropy = (
        each.new_zeros(mask.size).index_copy(0, index, each).view(mask.shape)
        for each in (logp, entropy)
    )
    return TokenLogprobs(logp, entropy, to_device(mask, logp.device))


def is_sharded(model: torch.nn.Module) -> bool:
    """Returns whether ZeRO-3 has partitioned the model's parameters."""
    return hasattr(next(model.parameters()), "ds_id")


def sliding_window(model: PreTrainedModel) -> int | None:
    """Returns the window of the layers that have one."""
    window: int | None = getattr(model.config.get_text_config(), "sliding_window", None)
    return window


def rounding_error(model: PreTrainedModel) -> float:
    """Returns how far two correct computations of a log-probability may differ by rounding."""
    return 1e-3 if model.dtype == torch.float32 else 0.5
