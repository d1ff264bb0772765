"""Seeded shuffles, which a resumed run reproduces from a counter alone."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, starmap

from trimtab.episodes import Task
from trimtab.errors import DataError
from trimtab.utils.hashing import derive_seed


@lru_cache(maxsize=128)  # Each part of a mixture has a shuffle of its own.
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


def task_stream(
    tasks: Sequence[Task], weights: Mapping[str, float], seed: int
) -> Callable[[int], Task]:
    """Returns a function that gives the task at each position of an endless, shuffled stream.

    Args:
        tasks: The training tasks.
        weights: Each part's share of the stream, for a mixture. A part repeats its own tasks as
            often as that takes. For one environment it is empty.
        seed: The run's seed.
    """
    if not weights:
        return lambda position: tasks[index_at(position, len(tasks), seed)]
    parts = {name: [task for task in tasks if task.part == name] for name in weights}
    if empty := [name for name, own in parts.items() if not own]:
        raise DataError(f"No training task belongs to the part '{empty[0]}'.")

    def task_at(position: int) -> Task:
        name, earlier = part_at(position, weights)
        return parts[name][index_at(earlier, len(parts[name]), derive_seed(seed, name))]

    return task_at


def part_at(position: int, weights: Mapping[str, float]) -> tuple[str, int]:
    """Returns the part at a position of the stream, and how often it occurred before.

    This is Sainte-Laguë apportionment: the k-th task of a part is due at `(k + 0.5) / weight`. So
    every batch has each part's share up to rounding, which random draws would not give.
    """
    # Fewer than `position` tasks are due at this time, and only a few more need to be counted.
    time = max(position - len(weights), 0) / sum(weights.values())
    counts = {name: math.floor(time * weight + 0.5) for name, weight in weights.items()}

    def next_due() -> str:
        return min(weights, key=lambda name: (counts[name] + 0.5) / weights[name])

    for _ in range(position - sum(counts.values())):
        counts[next_due()] += 1
    return (name := next_due()), counts[name]
