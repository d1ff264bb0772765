"""Mixes the data that a model has not been trained on with some that it has, against forgetting."""

import json
import random
import sys
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Generic, TypeVar

from trimtab.episodes import Episode, Task
from trimtab.utils.hashing import derive_seed, digest

Item = TypeVar("Item", Task, Episode)

# A handful of new items alone would be learned by heart.
_MIN_ITEMS = 64


@dataclass(frozen=True)
class Mix(Generic[Item]):
    """The tasks or demonstrations that a run of continual learning trains on."""

    new: list[Item]
    earlier: list[Item]
    left_out: int = 0
    """How many new items there was no room for."""

    @classmethod
    def join(cls, mixes: Sequence["Mix[Item]"]) -> "Mix[Item]":
        """Joins the choices for the parts of a mixture of environments."""
        return cls(
            [item for mix in mixes for item in mix.new],
            [item for mix in mixes for item in mix.earlier],
            sum(mix.left_out for mix in mixes),
        )

    @property
    def items(self) -> list[Item]:
        """Lists the new items last, where the rollout validation takes its sample."""
        return self.earlier + self.new

    def describe(self, noun: str) -> str:
        more = f" ({self.left_out:,} more are left for later)" if self.left_out else ""
        return f"{len(self.new):,} new {noun}{more} and {len(self.earlier):,} earlier ones"


def hash_task(task: Task) -> str:
    """Hashes the data too, since a task may be corrected, and an export may reuse an id."""
    as_stored = json.loads(json.dumps(task.data, default=str))
    return digest([task.id, as_stored])


def hash_demo(episode: Episode) -> str:
    turns = [(turn.observation_key, turn.reply) for turn in episode.turns]
    return digest([episode.task_id, turns])


def mix_with_earlier(
    items: Sequence[Item],
    hash_item: Callable[[Item], str],
    trained_on: Set[str],
    replay: float,
    limit: int = sys.maxsize,
    start: int = 0,
) -> Mix[Item]:
    """Chooses new items, and a random sample of the earlier ones. Equal data gives an equal mix.

    Args:
        items: All that there is now.
        hash_item: Identifies an item in `trained_on`.
        trained_on: The hashes of the earlier items.
        replay: The share of earlier items in the mix. It is higher if few items are new.
        limit: The most items in the mix. If no item is new, earlier ones fill it.
        start: Where in `items` to begin taking new ones, if there is no room for all.
    """
    hashes = list(map(hash_item, items))
    earlier = [index for index, each in enumerate(hashes) if each in trained_on]
    unseen = [index for index, each in enumerate(hashes) if each not in trained_on]
    room = limit - min(len(earlier), int(limit * replay))
    new = sorted(sorted(unseen, key=lambda index: (index - start) % len(items))[:room])
    if not new:
        wanted = limit
    elif replay:
        wanted = max(round(len(new) * replay / (1 - replay)), _MIN_ITEMS - len(new))
    else:
        wanted = 0
    rng = random.Random(derive_seed([hashes[index] for index in new]))
    sample = rng.sample(earlier, min(wanted, limit - len(new), len(earlier)))
    return Mix([items[i] for i in new], [items[i] for i in sample], len(unseen) - len(new))
