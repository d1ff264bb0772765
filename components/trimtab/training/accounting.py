"""Where an iteration's rollouts went."""

from trimtab.algorithms.filters import Batch, is_flat
from trimtab.episodes import StopReason, episodes_of, turns_of
from trimtab.training.state import Record


def env_steps(batch: Batch) -> int:
    """One for each action, and for a turn with none. Filtered and broken episodes count."""
    played = (each for group in batch.sampled for each in (*group.episodes, *group.errors))
    return sum(max(len(turn.actions), 1) for turn in turns_of(list(played)))


def account(batch: Batch, tolerance: float) -> Record:
    """What became of the groups and tokens. The update accounts for those that reached it."""
    flat = [group for group in batch.dropped if is_flat(group, tolerance)]
    surplus = [group for group in batch.dropped if not is_flat(group, tolerance)]
    kept, padded = episodes_of(batch.kept), sum(is_flat(group, tolerance) for group in batch.kept)
    broken = [episode for group in batch.sampled for episode in group.errors]
    tokens = {
        "tokens_sampled": episodes_of(batch.sampled) + broken,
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
        **{name: sum(each.sampled_tokens for each in which) for name, which in tokens.items()},
    }
