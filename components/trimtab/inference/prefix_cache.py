"""A local sampler that runs the model only once on each prefix, until the weights change."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from trimtab.episodes import Ids
from trimtab.inference.base import SamplingRequest, SamplingResult
from trimtab.inference.cache_budget import BudgetedSampler
from trimtab.inference.sampling import SequenceState, extend_sequences
from trimtab.models.kernels.chunked_logprobs import OutputHead
from trimtab.models.kernels.tree_attention import run_tree
from trimtab.models.policy import Policy
from trimtab.models.prefix_tree import Branch, PrefixTree, pack_by_prefix, subtree

_MAX_LOGITS_PER_CHUNK = 1 << 23
_MIN_EVICTED_SHARE = 1 / 8
_EMPTY_PATH = np.empty(0, np.int64)

_Path = NDArray[np.int64]


class PrefixKVCache:
    """Stores the keys, values and last hidden state for every node of a prefix tree."""

    def __init__(self, model: PreTrainedModel, tokens_per_pass: int) -> None:
        self.tree = PrefixTree()
        self._model, self._head = model, OutputHead.of(model)
        self._tokens_per_pass = tokens_per_pass
        self._states: dict[object, Tensor] = {}
        self._computed = 0

    def logits(self, nodes: Sequence[int]) -> Tensor:
        """Runs the model on any new nodes, and returns logits of shape `[len(nodes), vocab]`."""
        for branches in _split_into_passes(self.tree.take_new(), self._tokens_per_pass):
            hidden = run_tree(self._model, branches, store=self)
            self.extend("hidden", hidden)
            self._computed += len(hidden)
        return self._head(self._states["hidden"][list(nodes)])

    def keep_only(self, sequences: Sequence[Ids]) -> None:
        """Evicts every node that is not a prefix of these sequences, and renumbers the rest.

        It does nothing if that would free too little to be worth copying the rest.
        """
        paths = [self.tree.find(ids) for ids in sequences]
        if len(set().union(*paths)) > (1 - _MIN_EVICTED_SHARE) * len(self.tree):
            return
        # Proposals may not have run.
        tree, kept = subtree(zip(sequences, paths, strict=True), self._computed)
        rows = torch.tensor(kept, dtype=torch.int64, device=self._model.device)
        for states in self._states.values():
            states[: len(kept)] = states.index_select(0, rows)
        self.tree, self._computed = tree, len(kept)

    def extend(self, name: object, values: Tensor) -> Tensor:
        """Writes the new nodes' values, `[new_nodes, ...]`, and returns the whole named buffer.

        The buffer's row `i` belongs to node `i`. It may have unused rows at its end.
        """
        end = self._computed + len(values)
        buffer = self._states.get(name, values[:0])
        if len(buffer) < end:
            larger = values.new_empty((2 * end, *values.shape[1:]))
            larger[: self._computed] = buffer[: self._computed]
            buffer = self._states[name] = larger
        buffer[self._computed : end] = values
        return buffer


def _split_into_passes(branches: list[Branch], budget: int) -> Iterator[list[Branch]]:
    batch: list[Branch] = []
    tokens = 0
    for branch in branches:
        if batch and tokens + len(branch.tokens) > budget:
            yield batch
            batch, tokens = [], 0
        batch.append(branch)
        tokens += len(branch.tokens)
    if batch:
        yield batch


class NgramProposer:
    """Proposes the next tokens where nearly all earlier replies agree on them, as inside tags.

    Proposed tokens are only run through the model early, in a pass that is needed anyway. Every
    token is still sampled from the model, so a wrong proposal costs time and changes nothing.
    """

    _MAX_TOKENS = 16
    _MIN_COUNT = 4
    _MIN_SHARE = 0.9

    def __init__(self, stop_ids: frozenset[int]) -> None:
        self._stop_ids = stop_ids
        self._counts: defaultdict[Ids, Counter[int]] = defaultdict(Counter)

    def update(self, reply: Ids, count: int) -> None:
        """Counts the trigrams of a reply that was sampled `count` times."""
        for index, token in enumerate(reply):
            self._counts[reply[max(index - 2, 0) : index]][token] += count

    def propose(self, reply: list[int], max_tokens: int) -> list[int]:
        """Returns up to `max_tokens` tokens that are likely to follow the reply so far."""
        context, proposal = tuple(reply[-2:]), list[int]()
        limit = min(max_tokens, self._MAX_TOKENS)
        while len(proposal) < limit and (counts := self._counts.get(context)):
            ((token, count),) = counts.most_common(1)
            needed = max(self._MIN_COUNT, self._MIN_SHARE * counts.total())
            if token in self._stop_ids or count < needed:
                break
            proposal.append(token)
            context = (*context[-1:], token)
        return proposal


class PrefixCacheSampler(BudgetedSampler):
    """Samples through a `PrefixKVCache`, so that episodes and their turns share computation.

    It also caches each node's likeliest token, which answers most steps without any logits.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.update_weights(0)

    def update_weights(self, version: int) -> None:
        super().update_weights(version)
        self._proposer = NgramProposer(self._policy.chat_tokenizer.stop_ids)

    def _empty_cache(self) -> None:
        self._cache = PrefixKVCache(self._policy.model, self._policy.logprob_model.tokens_per_pass)
        self._clear_node_lookups()

    def _clear_node_lookups(self) -> None:
        self._prompt_paths: dict[Ids, _Path] = {}
        self._top_tokens: dict[tuple[int, float], tuple[int, float]] = {}

    @torch.inference_mode()
    def _sample(
        self, requests: Sequence[SamplingRequest], temperature: float, max_tokens: int, budget: int
    ) -> list[SamplingResult]:
        stop_ids = self._policy.chat_tokenizer.stop_ids
        sequences = [
            SequenceState(request, temperature, max_tokens, stop_ids) for request in requests
        ]
        batches = pack_by_prefix([request.prompt for request in requests], budget, max_tokens)
        for number, batch in enumerate(batches):
            if len(self._cache.tree) > budget:
                # Always keep the first batch. If each kept its own, it would evict the next one.
                # One more is held beside it in any case, so the second stays until it has run.
                kept = chain.from_iterable(batches[: 2 if number < 2 else 1])
                self._cache.keep_only([requests[index].prompt for index in kept])
                self._clear_node_lookups()
            self._generate([sequences[index] for index in batch], temperature, max_tokens)
        for ids, count in Counter(tuple(sequence.ids) for sequence in sequences).items():
            self._proposer.update(ids, count)
        return [sequence.result(self.version) for sequence in sequences]

    def _generate(
        self, sequences: list[SequenceState], temperature: float, max_tokens: int
    ) -> None:
        paths = dict.fromkeys(sequences, _EMPTY_PATH)
        while paths:
            waiting: defaultdict[int, list[SequenceState]] = defaultdict(list)
            for sequence, path in paths.items():
                sequence.append_forced()
                if sequence.stop_reason:
                    continue
                path = paths[sequence] = self._extend_path(sequence, path, max_tokens)
                node = int(path[-1])
                top = self._top_tokens.get((node, temperature))
                if not (top and sequence.try_append_top(*top)):
                    waiting[node].append(sequence)
            self._sample_next(waiting, temperature)
            paths = {sequence: path for sequence, path in paths.items() if not sequence.stop_reason}

    def _extend_path(self, sequence: SequenceState, path: _Path, max_tokens: int) -> _Path:
        """Extends the sequence's path of tree nodes to its last token, and adds a proposal."""
        tree, prompt, ids = self._cache.tree, sequence.request.prompt, sequence.ids
        size_before = len(tree)
        if not len(path):
            if prompt not in self._prompt_paths:
                self._prompt_paths[prompt] = tree.extend(path, prompt)
            path = self._prompt_paths[prompt]
        path = tree.extend(path, ids[len(path) - len(prompt) :])
        if len(tree) > size_before and not sequence.request.grammar:
            tree.extend(path, self._proposer.propose(ids, max_tokens - len(ids) - 1))
        return path

    def _sample_next(self, waiting: dict[int, list[SequenceState]], temperature: float) -> None:
        """Samples a token for each sequence. `waiting` lists the sequences by their last node."""
        vocab_size = self._policy.model.config.get_text_config().vocab_size
        nodes, size = list(waiting), max(64, _MAX_LOGITS_PER_CHUNK // vocab_size)
        for start in range(0, len(nodes), size):
            chunk = nodes[start : start + size]
            sequences = [sequence for node in chunk for sequence in waiting[node]]
            rows = [row for row, node in enumerate(chunk) for _ in waiting[node]]
            sampled = extend_sequences(sequences, self._cache.logits(chunk), rows, temperature)
            tops = zip(sampled.top_ids, sampled.top_logprobs, strict=True)
            for node, top in zip(chunk, tops, strict=True):
                self._top_tokens[node, temperature] = top
