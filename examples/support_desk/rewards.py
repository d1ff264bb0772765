"""Rewards that need nothing of the environment's insides."""

from trimtab import Task, Turn


def wordy(task: Task, turn: Turn) -> float:
    """Hundreds of characters beyond the first 200, reasoning included."""
    return max(0, len(turn.reply) - 200) / 100
