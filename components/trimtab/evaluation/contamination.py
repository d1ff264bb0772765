"""Unseen tasks can still show the model observations that it was trained on. This counts them."""

from collections.abc import Sequence

from trimtab.episodes import Episode, turns_of
from trimtab.utils.hashing import derive_seed


def observation_hashes(episodes: Sequence[Episode]) -> set[int]:
    return set(map(derive_seed, {turn.observation for turn in turns_of(episodes)}))


def count_contamination(tested: Sequence[Episode], trained_on: set[int]) -> dict[str, int]:
    seen = observation_hashes(tested)
    return {"distinct": len(seen), "also_in_training": len(seen & trained_on)}
