"""Dynamic filtering (DAPO): spend the update on groups whose episodes differ."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from trimtab.episodes import Group

_FLAT_TOLERANCE = 1e-9


def is_flat(group: Group) -> bool:
    """Whether all returns are equal, so that no episode is better than another."""
    returns = group.returns
    return not returns or max(returns) - min(returns) <= _FLAT_TOLERANCE


@dataclass(frozen=True)
class Batch:
    kept: list[Group]
    dropped: list[Group]
    rounds: int

    @property
    def sampled(self) -> list[Group]:
        return self.kept + self.dropped


def fill_batch(roll_out: Callable[[int], Sequence[Group]], size: int, max_rounds: int) -> Batch:
    """Rolls out rounds until `size` groups have contrast, and pads with the last round's flat ones.

    With one round, every group is kept: that is no filter at all.
    """
    kept: list[Group] = []
    dropped: list[Group] = []
    for rounds in range(1, max_rounds + 1):
        groups = sorted(roll_out(rounds - 1), key=is_flat)
        usable = len(groups) if rounds == max_rounds else sum(not is_flat(g) for g in groups)
        taken = min(usable, size - len(kept))
        kept += groups[:taken]
        dropped += groups[taken:]
        if len(kept) == size:
            break
    return Batch(kept, dropped, rounds)
