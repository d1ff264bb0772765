"""Seeded orders, which a resumed run finds again from a count alone."""

import random
from functools import lru_cache

from trimtab.utils.hashing import derive_seed


@lru_cache(maxsize=4)
def _shuffled(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def shuffled_batches(count: int, size: int, seed: int) -> list[list[int]]:
    order = _shuffled(count, seed)
    return [order[start : start + size] for start in range(0, count, size)]


def index_at(cursor: int, count: int, seed: int) -> int:
    """The item at a place in an endless stream that takes each item once an epoch."""
    epoch, place = divmod(cursor, count)
    return _shuffled(count, derive_seed(seed, "tasks", epoch))[place]
