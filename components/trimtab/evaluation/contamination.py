"""Counts test observations that also occurred in training, as they can on unseen tasks."""

from collections.abc import Sequence

from trimtab.episodes import Episode, turns_of
from trimtab.utils.hashing import derive_seed


def observation_hashes(episodes: Sequence[Episode]) -> set[int]:
    """Returns a hash of each distinct observation in the episodes, pictures included."""
    return set(map(derive_seed, {turn.observation_key for turn in turns_of(episodes)}))


def count_contamination(tested: Sequence[Episode], trained_on: set[int]) -> dict[str, int]:
    """Counts the distinct observations in `tested`, and those whose hash is in `trained_on`."""
    seen = observation_hashes(tested)
    return {"distinct": len(seen), "also_in_training": len(seen & trained_on)}
