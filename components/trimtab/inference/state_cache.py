"""Shares prefixes in sampling, for models that mix recurrent layers with attention.

A recurrent layer's state sums up all tokens so far, and cannot be cut back to an earlier token.
So the cache keeps whole states: at the end of each prompt, and where two prompts part.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache, PreTrainedModel
from transformers.cache_utils import LinearAttentionLayer

from trimtab.episodes import Ids
from trimtab.models.prefix_tree import shared_length

MODEL_TYPES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")
"""The models whose recurrent layers are known to continue from a state by several tokens."""
# A state is as large as the keys and values of many tokens, so a short prefix is not worth one.
_MIN_SHARED = 16


@dataclass(frozen=True)
class PrefixState:
    """Holds all that is needed to continue one prefix."""

    length: int
    layers: list[tuple[Tensor, Tensor]]
    """Keys and values, each [1, kv_heads, length, head_dim], or a recurrent layer's two states."""
    logits: Tensor
    """The next token's logits, [1, vocab]."""


class StateBatch:
    """Continues several prefixes together. Their keys and values are padded on the left.

    Args:
        model: One of the `MODEL_TYPES`.
        states: The state of each row, or only None for rows that all start from nothing.
    """

    def __init__(self, model: PreTrainedModel, states: Sequence[PrefixState | None]) -> None:
        self._model, self._cache = model, DynamicCache(config=model.config)
        self._lengths = [state.length if state else 0 for state in states]
        self._width = max(self._lengths)
        self.logits = torch.empty(0)
        """Each row's next-token logits, [rows, vocab]."""
        if self._width:
            self._load(cast(Sequence[PrefixState], states))

    @torch.no_grad()
    def extend(self, tokens: Sequence[Ids]) -> None:
        """Appends equally many tokens to each row. Padding here would enter the states."""
        device, count = self._model.device, len(tokens[0])
        starts = torch.tensor(self._lengths, device=device)[:, None]
        positions = starts + torch.arange(-self._width, count, device=device)
        self.logits = self._model(
            input_ids=torch.tensor(tokens, device=device),
            attention_mask=(positions >= 0).long(),
            position_ids=positions[:, -count:],
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        ).logits[:, -1]
        self._lengths = [length + count for length in self._lengths]
        self._width += count

    def keep(self, rows: Sequence[int]) -> None:
        """Drops all other rows."""
        index = torch.tensor(rows, device=self._model.device)
        self._cache.reorder_cache(cast(torch.LongTensor, index))
        self._lengths, self.logits = [self._lengths[row] for row in rows], self.logits[index]

    def state(self, row: int) -> PrefixState:
        """Returns a copy of one row's state, without its padding."""
        length, layers = self._lengths[row], []
        layer: Any
        for layer in self._cache.layers:
            if isinstance(layer, LinearAttentionLayer):
                pair: Any = layer.conv_states[0], layer.recurrent_states[0]
            else:
                pair = layer.keys[:, :, -length:], layer.values[:, :, -length:]
            layers.append((pair[0][row, None].clone(), pair[1][row, None].clone()))
        return PrefixState(length, layers, self.logits[row, None].clone())

    def _load(self, states: Sequence[PrefixState]) -> None:
        self.logits = torch.cat([state.logits for state in states])
        layer: Any
        for index, layer in enumerate(self._cache.layers):
            firsts, seconds = zip(*(state.layers[index] for state in states), strict=True)
            if isinstance(layer, LinearAttentionLayer):
                layer.update_conv_state(torch.cat(firsts))
                layer.update_recurrent_state(torch.cat(seconds))
                layer.cumulative_length_linear.fill_(self._width)  # Masks are offset by it.
            else:
                layer.update(self._padded(firsts), self._padded(seconds))

    def _padded(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([pad(each, (0, 0, self._width - each.shape[2], 0)) for each in tensors])


class StateCache:
    """Computes the states of prompts, and keeps them for later prompts that extend them.

    Sizes are in tokens, where a token stands for keys and values in every layer of the model.

    Args:
        model: One of the `MODEL_TYPES`.
        capacity: The size of the states to keep between calls. The oldest go first.
        tokens_per_pass: The most tokens in a pass of the prefill, unless one row has more.
    """

    def __init__(self, model: PreTrainedModel, capacity: int, tokens_per_pass: int) -> None:
        self._model, self.capacity, self._tokens_per_pass = model, capacity, tokens_per_pass
        self._states: dict[Ids, PrefixState] = {}
        (batch := StateBatch(model, [None])).extend([(0,)])
        state, kinds = batch.state(0), model.config.get_text_config().layer_types
        sizes = [first.nbytes + second.nbytes for first, second in state.layers]
        growing = [
            size for size, kind in zip(sizes, kinds, strict=True) if kind == "full_attention"
        ]
        token_bytes = max(growing, default=min(sizes)) * len(sizes)
        self._per_token = sum(growing) / token_bytes
        self._fixed = (sum(sizes) - sum(growing) + state.logits.nbytes) / token_bytes

    def size_of(self, length: int) -> int:
        """Returns the size of the state of a prefix with this many tokens."""
        return 1 + int(self._fixed + self._per_token * length)

    @property
    def size(self) -> int:
        """The size of the states that are kept."""
        return sum(self.size_of(len(prefix)) for prefix in self._states)

    def prefill(self, prompts: Sequence[Ids]) -> StateBatch:
        """Returns a batch with one row for each prompt. Equal prompts are computed once."""
        parents = self._plan(set(prompts))
        for prefix, uses in Counter([*parents.values(), *prompts]).items():
            # A state with one successor is an earlier turn, which is not needed again.
            if uses > 1 and prefix in self._states:
                self._states[prefix] = self._states.pop(prefix)
        while parents:
            ready = {prefix: start for prefix, start in parents.items() if start not in parents}
            self._states |= self._compute(ready)
            parents = {prefix: start for prefix, start in parents.items() if prefix not in ready}
        states, excess = [self._states[prompt] for prompt in prompts], self.size - self.capacity
        while excess > 0:
            excess -= self.size_of(self._states.pop(next(iter(self._states))).length)
        return StateBatch(self._model, states)

    def _plan(self, prompts: Collection[Ids]) -> dict[Ids, Ids]:
        """Maps each prefix that needs a new state to the longest one that it can start from."""
        new = {prompt for prompt in prompts if prompt not in self._states}
        forks = {
            first[: shared_length(first, second)]
            for first, second in pairwise(sorted({*new, *self._states}))
            if first in new or second in new
        }
        parents: dict[Ids, Ids] = {}
        path: list[Ids] = [()]  # In sorted order, a prefix comes just before its extensions.
        for prefix in sorted({*new, *forks, *self._states} - {()}):
            while prefix[: len(path[-1])] != path[-1]:
                path.pop()
            if prefix not in self._states:
                if prefix not in new and len(prefix) - len(path[-1]) < _MIN_SHARED:
                    continue
                parents[prefix] = path[-1]
            path.append(prefix)
        return parents

    def _compute(self, parents: dict[Ids, Ids]) -> dict[Ids, PrefixState]:
        """Extends each parent's state to its prefix.

        Rows cannot be padded, so each one's new tokens are split into powers of two, and rows run
        together for each power that they have.
        """
        states = {prefix: self._states.get(parent) for prefix, parent in parents.items()}
        counts = {prefix: len(prefix) - len(parent) for prefix, parent in parents.items()}
        is_even = len(set(counts.values())) == 1
        longest = max(counts.values())
        steps = [longest] if is_even else [1 << bit for bit in range(longest.bit_length())][::-1]
        for step in steps:
            groups = defaultdict[bool, list[Ids]](list)
            for prefix, count in counts.items():
                if count >= step:
                    groups[states[prefix] is None].append(prefix)
            rows = max(1, self._tokens_per_pass // step)
            passes = (
                each[at : at + rows] for each in groups.values() for at in range(0, len(each), rows)
            )
            for group in passes:
                batch = StateBatch(self._model, [states[prefix] for prefix in group])
                batch.extend([prefix[-counts[prefix] :][:step] for prefix in group])
                for row, prefix in enumerate(group):
                    states[prefix], counts[prefix] = batch.state(row), counts[prefix] - step
        return cast(dict[Ids, PrefixState], states)
