"""A prefix tree of token sequences, in which each distinct prefix is one node."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, starmap

import numpy as np
from numpy.typing import NDArray

from trimtab.episodes import Ids

_ROOT = -1

Pack = Callable[[int], list[list[int]]]
"""From a budget of tokens to batches of indices."""


@dataclass(frozen=True)
class Branch:
    """A run of new nodes. `path` leads from the root to its tip, and ends with one node a token."""

    path: NDArray[np.int64]
    tokens: Sequence[int]

    @property
    def start(self) -> int:
        """The position of the branch's first token in its sequence."""
        return len(self.path) - len(self.tokens)


class PrefixTree:
    """Numbers nodes as they are made, so that a node always comes after its ancestors."""

    def __init__(self) -> None:
        self._nodes: dict[int, int] = {}
        self._new: list[Branch] = []

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, tokens: Sequence[int], under: Sequence[int] = ()) -> list[int]:
        """The path that continues the path `under` with `tokens`, making any missing nodes."""
        nodes, size_before = self._nodes, len(self._nodes)
        path = list(under)
        node = path[-1] if path else _ROOT
        for token in tokens:
            # One integer for the pair: millions of tuples would keep the garbage collector busy.
            node = nodes.setdefault(node << 32 | token, len(nodes))
            path.append(node)
        if made := len(nodes) - size_before:
            self._new.append(Branch(np.array(path), tokens[-made:]))
        return path

    def find(self, tokens: Sequence[int]) -> list[int]:
        """The path along `tokens`, as far as the tree has it."""
        path, node = list[int](), _ROOT
        for token in tokens:
            if (node := self._nodes.get(node << 32 | token, _ROOT)) == _ROOT:
                break
            path.append(node)
        return path

    def take_new(self) -> list[Branch]:
        """The nodes made since the last call, in order."""
        new, self._new = self._new, []
        return new


def pass_limit(budget: int, longest: int) -> int:
    """With room beside the longest row, or else long rows would share nothing."""
    return max(budget, longest + budget // 4)


def prefix_packer(units: Sequence[Sequence[Ids]], reserve: int = 0, shares: bool = True) -> Pack:
    """Packs indices into batches of at most so many distinct tokens, with alike units together.

    A unit's sequences stay together, and each also costs `reserve`.
    """

    def saved(one: Ids, other: Ids) -> int:
        return shared_length(one, other) if shares else 0

    order = sorted(range(len(units)), key=lambda index: units[index][0])
    alone = [
        sum(reserve + len(ids) for ids in units[index])
        - sum(starmap(saved, pairwise(units[index])))
        for index in order
    ]
    savings = [0, *starmap(saved, pairwise(units[index][0] for index in order))]

    def pack(budget: int) -> list[list[int]]:
        batches: list[list[int]] = []
        room, limit = 0, pass_limit(budget, max(alone, default=0))
        for index, cost, saving in zip(order, alone, savings, strict=False):
            if batches and cost - saving <= room:
                room += saving
            else:
                batches.append([])
                room = limit
            batches[-1].append(index)
            room -= cost
        return batches

    return pack


def pack_by_prefix(sequences: Sequence[Ids], budget: int, reserve: int = 0) -> list[list[int]]:
    return prefix_packer([[ids] for ids in sequences], reserve)(budget)


def pack_padded(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Indices in batches of at most `budget` tokens, padding included."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def partition_micro_batches(pack: Pack, budget: int, ranks: int) -> list[list[list[int]]]:
    """Each rank's batches: equally many, of which some may be empty, and the largest as small as
    it can be. `pack` cuts a sorted order, so a prefix is computed twice only where that saves time.
    """
    if ranks == 1:
        return [pack(budget)]
    slots = -(-len(pack(budget)) // ranks) * ranks
    batches = pack(bisect_left(range(budget), True, 1, key=lambda size: len(pack(size)) <= slots))
    batches += [[] for _ in range(slots - len(batches))]
    return [batches[rank::ranks] for rank in range(ranks)]


def shared_length(one: Ids, other: Ids) -> int:
    if one == other:
        return len(one)
    places = range(min(len(one), len(other)))
    return bisect_left(places, True, key=lambda at: one[: at + 1] != other[: at + 1])
