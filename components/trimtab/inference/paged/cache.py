"""Assigns the slots of a `KVPool` to the nodes of a prefix tree, and prefills new nodes."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedModel

from trimtab.episodes import Ids, position_shift
from trimtab.models.devices import to_device
from trimtab.models.inputs import Inputs
from trimtab.models.kernels.paged_attention import PREFILL_QUERIES, KVPool, PagedBatch, run_paged
from trimtab.models.prefix_tree import Branch, PrefixTree, subtree

Slots = NDArray[np.int64]


class PagedKVCache:
    """Keeps the keys and values of every prefix that was computed. Eviction moves no data."""

    def __init__(self, model: PreTrainedModel, compile: bool, first_size: int = 0) -> None:
        self.pool, self.tree = KVPool(), PrefixTree()
        self._model, self._compile, self._first_size = model, compile, first_size
        self._slot_of_node = self._free = np.empty(0, np.int64)

    def prepare(
        self, prefixes: Sequence[Ids], extra: int, budget: int, tokens_per_pass: int
    ) -> tuple[list[list[int]], Slots]:
        """Computes these prefixes, and sets further slots aside.

        Args:
            prefixes: Token ids, which may repeat or be empty.
            extra: How many further slots each prefix needs.
            budget: Other prefixes are evicted before the pool grows beyond this many slots.
            tokens_per_pass: The most tokens in one pass of the prefill.

        Returns:
            Each prefix's path of nodes, and the further slots, [prefixes, extra].
        """
        distinct, reserved = dict.fromkeys(prefixes), len(prefixes) * extra
        paths = {ids: self.tree.add(ids) for ids in distinct}
        if len(self.tree) + reserved > budget:
            self._keep_only(paths.items())
            paths = {ids: self.tree.add(ids) for ids in distinct}
        new_nodes = len(self.tree) - len(self._slot_of_node)
        slots = self._allocate(new_nodes + reserved, budget)
        self._slot_of_node = np.concatenate([self._slot_of_node, slots[:new_nodes]])
        for branches in _passes(self.tree.take_new(), tokens_per_pass):
            self._prefill(branches)
        return [paths[ids] for ids in prefixes], slots[new_nodes:].reshape(len(prefixes), extra)

    def slots_of(self, path: Sequence[int] | NDArray[np.int64]) -> Slots:
        return self._slot_of_node[np.asarray(path, np.int64)]

    def commit(self, continuations: Iterable[tuple[list[int], Sequence[int], Slots]]) -> None:
        """Takes back the slots that `prepare` set aside, and keeps those with new prefixes.

        A continuation is a path, the tokens that were computed after it, and its slots.
        """
        kept, free = [self._slot_of_node], [self._free]
        for path, tokens, slots in continuations:
            size_before = len(self.tree)
            self.tree.add(tokens, path)
            known = len(tokens) - (len(self.tree) - size_before)
            kept.append(slots[known : len(tokens)])
            free += [slots[:known], slots[len(tokens) :]]
        self.tree.take_new()
        self._slot_of_node, self._free = np.concatenate(kept), np.concatenate(free)

    def _keep_only(self, paths: Iterable[tuple[Ids, list[int]]]) -> None:
        """Starts a new tree, with those nodes of these paths that have been computed."""
        self.tree, kept = subtree(paths, len(self._slot_of_node))
        self._slot_of_node = self.slots_of(kept)
        self._free = np.setdiff1d(np.arange(self.pool.slots), self._slot_of_node)

    def _allocate(self, count: int, budget: int) -> Slots:
        if (missing := count - len(self._free)) > 0:
            size = self.pool.slots
            self.pool.grow(max(size + missing, min(max(size * 3 // 2, self._first_size), budget)))
            self._free = np.concatenate([self._free, np.arange(size, self.pool.slots)])
        slots, self._free = self._free[:count], self._free[count:]
        return slots

    def _prefill(self, branches: list[Branch]) -> None:
        blocks, start, first = [], 0, 0
        for branch in branches:
            for offset in range(0, len(branch.tokens), PREFILL_QUERIES):
                count = min(PREFILL_QUERIES, len(branch.tokens) - offset)
                blocks.append((start, first + offset, branch.start + offset, count))
            start, first = start + len(branch.path), first + len(branch.tokens)
        table = self.slots_of(np.concatenate([branch.path for branch in branches]))
        new = self.slots_of(np.concatenate([branch.path[branch.start :] for branch in branches]))
        arrays, device = (table.astype(np.int32), np.array(blocks), new), self._model.device
        described = [to_device(each, device) for each in arrays]
        batch = PagedBatch(self.pool, described[0], described[1], described[2], PREFILL_QUERIES)
        run_paged(self._model, Inputs.of(branches, device), batch, self._compile)


def _passes(branches: list[Branch], budget: int) -> Iterator[list[Branch]]:
    """Yields passes of `budget` tokens. It cuts long branches, so that memory stays bounded."""
    batch, room = list[Branch](), budget
    for branch in branches:
        tokens, shift = branch.tokens, branch.shift
        while tokens:
            taken, tokens = tokens[:room], tokens[room:]
            batch.append(Branch(branch.path[: len(branch.path) - len(tokens)], taken, shift))
            shift += position_shift(taken)
            if not (room := room - len(taken)):
                yield batch
                batch, room = [], budget
    if batch:
        yield batch
