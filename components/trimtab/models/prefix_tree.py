"""The prefix tree of token sequences, and the packing of sequences into micro-batches."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap

import numpy as np
from numpy.typing import NDArray

from trimtab.episodes import Ids, ImageToken, has_images

_ROOT = -1

Pack = Callable[[int], list[list[int]]]
"""A function from a token budget to batches of indices."""


@dataclass(frozen=True)
class Branch:
    """Describes a chain of new nodes.

    Attributes:
        path: The node numbers from the root to the chain's last node.
        tokens: The token ids of the new nodes, which are the last nodes of `path`.
        shift: What earlier pictures add to the first token's position id, under M-RoPE.
    """

    path: NDArray[np.int64]
    tokens: Sequence[int]
    shift: int = 0

    @property
    def start(self) -> int:
        """Returns the position of the branch's first token in its sequence."""
        return len(self.path) - len(self.tokens)


class PrefixTree:
    """Stores each distinct prefix as one node.

    Nodes are numbered as they are created, so a node always comes after its ancestors.
    """

    def __init__(self) -> None:
        self._nodes: dict[int, int] = {}
        self._new: list[Branch] = []
        self._shifts: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._nodes)

    def add(self, tokens: Sequence[int], under: Sequence[int] = ()) -> list[int]:
        """Extends the path `under` by `tokens`, creating nodes as needed, and returns it whole."""
        path: list[int] = self.extend(np.array(under, np.int64), tokens).tolist()
        return path

    def extend(self, under: NDArray[np.int64], tokens: Sequence[int]) -> NDArray[np.int64]:
        """Is `add` for paths as arrays, which is faster when a long path gets a few more tokens."""
        if not tokens:
            return under
        nodes, size_before = self._nodes, len(self._nodes)
        node = int(under[-1]) if len(under) else _ROOT
        # One integer for the pair: millions of tuples would keep the garbage collector busy.
        # An `ImageToken` leaves the bits from 32 to 95 free for the node.
        added = [node := nodes.setdefault((node << 32) + token, len(nodes)) for token in tokens]
        path = np.concatenate((under, added))
        if created := len(nodes) - size_before:
            new = tokens[-created:]
            shift = self._note_shifts(path, new) if self._shifts or has_images(new) else 0
            self._new.append(Branch(path, new, shift))
        return path

    def _note_shifts(self, path: NDArray[np.int64], new: Sequence[int]) -> int:
        """Stores the position shift after each new node, and returns that before the first."""
        before = self._shifts.get(int(path[-len(new) - 1]), 0) if len(path) > len(new) else 0
        steps = [each.shift if isinstance(each, ImageToken) and each.grid else 0 for each in new]
        if before or any(steps):
            after = list(accumulate(steps, initial=before))[1:]
            self._shifts.update(zip(path[-len(new) :].tolist(), after, strict=True))
        return before

    def find(self, tokens: Sequence[int]) -> list[int]:
        """Returns the path of the longest prefix of `tokens` that is in the tree."""
        path, node = list[int](), _ROOT
        for token in tokens:
            if (node := self._nodes.get((node << 32) + token, _ROOT)) == _ROOT:
                break
            path.append(node)
        return path

    def take_new(self) -> list[Branch]:
        """Returns the nodes created since the last call, in order."""
        new, self._new = self._new, []
        return new


def subtree(paths: Iterable[tuple[Ids, list[int]]], nodes: int) -> tuple[PrefixTree, list[int]]:
    """Returns a new tree of these sequences, and the old number of each of its nodes.

    Each sequence comes with its path in the old tree, of which only the first `nodes` are kept.
    """
    tree, kept = PrefixTree(), list[int]()
    for ids, path in paths:
        length = bisect_left(path, nodes)
        tree.add(ids[:length])
        for branch in tree.take_new():
            kept += path[branch.start : length]
    return tree, kept


def pass_limit(budget: int, longest: int) -> int:
    """Returns the most tokens in a pass, with room for long rows to share their prefix."""
    return max(budget, longest + budget // 4)


def prefix_packer(units: Sequence[Sequence[Ids]], reserve: int = 0, shares: bool = True) -> Pack:
    """Returns a function that packs units into batches, keeping shared prefixes together.

    Args:
        units: Each is a list of sequences that must stay in one batch.
        reserve: Extra tokens to count for each sequence, such as a reply still to be sampled.
        shares: Whether a shared prefix counts only once against the budget.
    """

    def saved(one: Ids, other: Ids) -> int:
        return shared_length(one, other) if shares else 0

    order = sorted(range(len(units)), key=lambda index: units[index][0])
    costs = [
        sum(reserve + len(ids) for ids in units[index])
        - sum(starmap(saved, pairwise(units[index])))
        for index in order
    ]
    savings = [0, *starmap(saved, pairwise(units[index][0] for index in order))]

    def pack(budget: int) -> list[list[int]]:
        batches: list[list[int]] = []
        room, limit = 0, pass_limit(budget, max(costs, default=0))
        for index, cost, saving in zip(order, costs, savings, strict=False):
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
    """Returns batches of indices, each of at most `pass_limit` distinct tokens."""
    return prefix_packer([[ids] for ids in sequences], reserve)(budget)


def pack_padded(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Yields batches of indices, each of at most `budget` tokens, padding included."""
    batch: list[int] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        if batch and (len(batch) + 1) * lengths[index] > budget:
            yield batch
            batch = []
        batch.append(index)
    if batch:
        yield batch


def partition_micro_batches(pack: Pack, budget: int, ranks: int) -> list[list[list[int]]]:
    """Returns each rank's micro-batches, as lists of indices.

    Every rank gets the same number, so some may be empty, and the largest is as small as possible.
    `pack` splits a sorted order, so a prefix is computed on two ranks only where that saves time.
    """
    if ranks == 1:
        return [pack(budget)]
    slots = -(-len(pack(budget)) // ranks) * ranks
    batches = pack(bisect_left(range(budget), True, 1, key=lambda size: len(pack(size)) <= slots))
    batches += [[] for _ in range(slots - len(batches))]
    return [batches[rank::ranks] for rank in range(ranks)]


def shared_length(one: Ids, other: Ids) -> int:
    """Returns the length of the longest common prefix."""
    if one == other:
        return len(one)
    positions = range(min(len(one), len(other)))
    return bisect_left(positions, True, key=lambda at: one[: at + 1] != other[: at + 1])
