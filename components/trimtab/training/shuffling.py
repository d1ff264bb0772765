"""Seeded shuffles, which a resumed run reproduces from a counter alone."""

import random
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, starmap

from trimtab.utils.hashing import derive_seed


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def shuffled_batches(count: int, size: int, seed: int) -> list[list[int]]:
    """Shuffles the indices below `count` and splits them into batches of at most `size`."""
    return shuffled_group_batches([1] * count, size, seed)


def shuffled_group_batches(group_sizes: Sequence[int], size: int, seed: int) -> list[list[int]]:
    """Shuffles whole groups of consecutive indices, and splits them into batches."""
    groups = list(starmap(range, pairwise(accumulate(group_sizes, initial=0))))
    order = [index for number in _shuffled(len(groups), seed) for index in groups[number]]
    return [order[start : start + size] for start in range(0, len(order), size)]


def index_at(cursor: int, count: int, seed: int) -> int:
    """Returns the index at `cursor` in an endless stream that is reshuffled every epoch."""
    epoch, offset = divmod(cursor, count)
    return _shuffled(count, derive_seed(seed, "tasks", epoch))[offset]
