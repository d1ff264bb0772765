"""Where an iteration's rollouts went."""

from collections import Counter
from collections.abc import Sequence

from trimtab.algorithms.filters import Batch, is_flat
from trimtab.episodes import Episode, Group, StopReason, episodes_of, turns_of
from trimtab.training.state import Record


def env_steps(groups: Sequence[Group]) -> int:
    """One for each action, and for a turn with none. Filtered and broken episodes count."""
    return sum(max(len(turn.actions), 1) for turn in turns_of(_played(groups)))


def account(batch: Batch, stale: list[Group], tolerance: float) -> Record:
    """What became of the groups and tokens. The update accounts for those that reached it."""
    flat = [group for group in batch.dropped if is_flat(group, tolerance)]
    surplus = [group for group in batch.dropped if not is_flat(group, tolerance)]
    kept, padded = episodes_of(batch.kept), sum(is_flat(group, tolerance) for group in batch.kept)
    broken = [episode for group in batch.sampled for episode in group.errors]
    tokens = {
        "tokens_sampled": _played(batch.sampled + stale),
        "tokens_dropped_stale": _played(stale),
        "tokens_dropped_flat": episodes_of(flat),
        "tokens_dropped_surplus": episodes_of(surplus),
        "tokens_dropped_error": broken,
        "tokens_dropped_void": [each for each in kept if each.stop_reason is StopReason.VOID],
    }
    return {
        "rounds": batch.rounds,
        "groups_sampled": len(batch.sampled),
        "groups_kept": len(batch.kept) - padded,
        "groups_padded": padded,
        "groups_stale": len(stale),
        **{name: sum(each.sampled_tokens for each in which) for name, which in tokens.items()},
    }


def policy_lags(batch: Batch, version: int, bound: int) -> Record:
    """By how many versions the kept turns are behind the policy that is to train on them."""
    versions = (turn.policy_version for turn in turns_of(episodes_of(batch.kept)))
    lags = Counter(version - each for each in versions if each is not None)
    if not (bound and lags):
        return {}
    return {
        "policy_lag_mean": sum(lags.elements()) / lags.total(),
        "policy_lag_max": max(lags),
        **{f"policy_lag/{lag}": lags[lag] / lags.total() for lag in range(bound + 1)},
    }


def _played(groups: Sequence[Group]) -> list[Episode]:
    return [each for group in groups for each in (*group.episodes, *group.errors)]
