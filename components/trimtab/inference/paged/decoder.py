"""Decodes several tokens for a batch without leaving the device."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.cuda import CUDAGraph
from torch.nn.functional import pad
from transformers import PreTrainedModel

from trimtab.chat.grammar import TokenSet
from trimtab.models.devices import to_device
from trimtab.models.inputs import Inputs
from trimtab.models.kernels.chunked_logprobs import OutputHead
from trimtab.models.kernels.paged_attention import KVPool, PagedBatch, run_paged

MAX_STEPS = 8
"""The most tokens that are drawn before the host looks for finished replies."""
_MIN_BATCH = 8
_MIN_TABLE = 1 << 20
_CDF_BLOCK = 256


def draw_tokens(logprobs: Tensor, uniforms: Tensor) -> Tensor:
    """Samples by the rule of `sample_tokens`, but on the device.

    Args:
        logprobs: Normalised log-probabilities, [batch, vocabulary].
        uniforms: Numbers in [0, 1), as float64, [batch, 1].

    Returns:
        The token ids, [batch, 1].
    """
    top_logprob, top = logprobs.max(dim=1, keepdim=True)
    top_probability = top_logprob.double().exp()
    others = logprobs.exp().scatter_(1, top, 0.0)
    # A cumulative sum along a whole row is slow on a GPU, so a block of ids is chosen first.
    blocks = pad(others, (0, -others.shape[1] % _CDF_BLOCK)).unflatten(1, (-1, _CDF_BLOCK))
    block, share = _invert(blocks.sum(dim=2), (uniforms - top_probability) / (1 - top_probability))
    inside = blocks.gather(1, block[:, :, None].expand(-1, -1, _CDF_BLOCK)).squeeze(1)
    offset, _ = _invert(inside, share)
    is_other = (uniforms >= top_probability) & (inside.gather(1, offset) > 0)
    return torch.where(is_other, block * _CDF_BLOCK + offset, top)


def _invert(weights: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the entry in which this share of a row's sum falls, and how far into that entry."""
    cumulative = weights.cumsum(dim=1, dtype=torch.float64)
    point = share * cumulative[:, -1:]
    index = torch.searchsorted(cumulative, point, right=True).clamp_(max=weights.shape[1] - 1)
    return index, 1 - (cumulative.gather(1, index) - point) / weights.gather(1, index)


class _Buffers(NamedTuple):
    """Holds all that a step reads and writes, at fixed addresses."""

    blocks: Tensor
    """The blocks of a `PagedBatch`, [batch, 4]."""
    tokens: Tensor
    """The tokens to run next, [batch]."""
    shifts: Tensor
    """What the pictures in each sequence add to its position ids, [batch]."""
    step: Tensor
    """The column of the next three tensors, each [batch, MAX_STEPS], that the next step uses."""
    uniforms: Tensor
    ids: Tensor
    logprobs: Tensor
    allowed: Tensor | None
    """The tokens that grammars allow, [batch, vocabulary]."""


class Decoder:
    """Runs decoding steps, as one CUDA graph for each padded batch size if `capture` is set."""

    def __init__(self, model: PreTrainedModel, pool: KVPool, compile: bool, capture: bool) -> None:
        self._model, self._pool, self._head = model, pool, OutputHead.of(model)
        self._compile, self._capture = compile, capture
        self._table = torch.empty(0, dtype=torch.int32, device=model.device)
        self._steps: dict[tuple[int, float, bool], tuple[_Buffers, CUDAGraph | None]] = {}
        self._pool_slots = pool.slots
        self._graph_memory: torch.cuda._POOL_HANDLE | None = None

    def set_table(self, slots: NDArray[np.int64]) -> None:
        """Takes the slots of the coming sequences, with those of the tokens still to be drawn."""
        if len(slots) > len(self._table) or self._pool_slots != self._pool.slots:
            # The graphs hold the old addresses.
            self._steps, self._graph_memory, self._pool_slots = {}, None, self._pool.slots
            self._table = self._table.new_empty(max(2 * len(slots), _MIN_TABLE))
        self._table[: len(slots)] = to_device(slots.astype(np.int32), self._model.device)

    def decode(
        self,
        rows: NDArray[np.int64],
        uniforms: NDArray[np.float64],
        temperature: float,
        allowed: Sequence[TokenSet | None],
    ) -> tuple[list[list[int]], list[list[float]]]:
        """Draws the next tokens of each sequence.

        Args:
            rows: For each sequence, [batch, 4]: where it starts in the table, the index and the
                id of its last token, which has not been run yet, and its `position_shift`.
            uniforms: One number for each token to draw, [batch, steps].
            temperature: Divides the logits. At 0 they are left as they are.
            allowed: For each sequence, the ids that it may draw, or None for all of them.

        Returns:
            The ids and their log-probabilities, both [batch, steps].
        """
        (count, steps), device = uniforms.shape, self._model.device
        size = max(_MIN_BATCH, 1 << (count - 1).bit_length())
        # Padding repeats the last sequence, and so writes the same values to the same slots.
        repeated = np.minimum(np.arange(size), count - 1)
        key = size, temperature, any(each is not None for each in allowed)
        buffers, graph = self._steps.get(key) or (self._new_buffers(size, key[2]), None)
        starts, positions, tokens, shifts = rows[repeated].T
        blocks = np.stack([starts, np.arange(size), positions, np.ones_like(starts)], axis=1)
        buffers.blocks.copy_(to_device(blocks, device))
        buffers.tokens.copy_(to_device(tokens, device))
        buffers.shifts.copy_(to_device(shifts, device))
        buffers.uniforms[:, :steps] = to_device(uniforms[repeated], device)
        buffers.step.zero_()
        if buffers.allowed is not None:
            _fill_allowed(buffers.allowed, [allowed[index] for index in repeated])
        step, is_new = partial(self.step, buffers, temperature), key not in self._steps
        if is_new:
            self._steps[key] = buffers, (graph := self._first_step(step))
        for _ in range(is_new, steps):
            graph.replay() if graph else step()
        return buffers.ids[:count, :steps].tolist(), buffers.logprobs[:count, :steps].tolist()

    def step(self, buffers: _Buffers, temperature: float) -> None:
        """Runs the last tokens, draws the next ones and advances. It reads nothing back."""
        starts, _, positions, _ = buffers.blocks.unbind(1)
        slots = self._table[starts + positions].long()
        batch = PagedBatch(self._pool, self._table, buffers.blocks, slots, 1)
        inputs = Inputs(buffers.tokens[None], (positions + buffers.shifts)[None])
        hidden = run_paged(self._model, inputs, batch, self._compile)
        logits = self._head(hidden, temperature or 1.0)
        if buffers.allowed is not None:
            logits = logits.where(buffers.allowed, -torch.inf)
        logprobs = logits.log_softmax(dim=1)
        ids = draw_tokens(logprobs, buffers.uniforms.index_select(1, buffers.step))
        buffers.ids.index_copy_(1, buffers.step, ids)
        buffers.logprobs.index_copy_(1, buffers.step, logprobs.gather(1, ids))
        buffers.tokens.copy_(ids[:, 0])
        positions.add_(1)
        buffers.step.add_(1)

    @torch.no_grad()
    def repeat_steps_without_waiting(self) -> None:
        """Runs the last step of each batch size again, and raises if one waits for the GPU."""
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(action="ignore"):  # It warns that it is a prototype.
            torch.cuda.set_sync_debug_mode("error")
        try:
            for (_, temperature, _), (buffers, _) in self._steps.items():
                buffers.blocks[:, 2].sub_(1)
                buffers.step.zero_()
                self.step(buffers, temperature)
        finally:
            torch.cuda.set_sync_debug_mode(mode)

    def _first_step(self, step: Callable[[], None]) -> CUDAGraph | None:
        """Runs a step, which compiles what it needs, and then captures one if it may."""
        if not self._capture:
            step()
            return None
        graph, stream = CUDAGraph(), _capture_stream(self._model.device)
        if self._graph_memory is None:
            # Nothing else frees the memory of earlier graphs, and a capture cannot reclaim any.
            torch.cuda.empty_cache()
            self._graph_memory = torch.cuda.graph_pool_handle()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
            # `torch.cuda.graph` would empty the allocator's cache again for every batch size.
            graph.capture_begin(self._graph_memory, capture_error_mode="thread_local")
            try:
                step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph

    def _new_buffers(self, size: int, has_grammar: bool) -> _Buffers:
        zeros = partial(torch.zeros, dtype=torch.int64, device=self._model.device)
        vocab_size = len(self._head.layer.weight)
        return _Buffers(
            blocks=zeros(size, 4),
            tokens=zeros(size),
            shifts=zeros(size),
            step=zeros(1),
            uniforms=zeros(size, MAX_STEPS, dtype=torch.float64),
            ids=zeros(size, MAX_STEPS),
            logprobs=zeros(size, MAX_STEPS, dtype=torch.float32),
            allowed=zeros(size, vocab_size, dtype=torch.bool) if has_grammar else None,
        )


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """There is one for each device, since every new stream gets its own cuBLAS workspace."""
    return torch.cuda.Stream(device)


def _fill_allowed(mask: Tensor, allowed: Sequence[TokenSet | None]) -> None:
    is_free = np.array([each is None for each in allowed])
    entries = [row * mask.shape[1] + each for row, each in enumerate(allowed) if each is not None]
    mask.copy_(to_device(is_free, mask.device)[:, None])
    mask.view(-1).index_fill_(0, to_device(np.concatenate(entries), mask.device), True)
