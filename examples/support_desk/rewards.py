"""Defines a reward function that needs no access to the environment's state."""

from trimtab import Task, Turn


def wordy(task: Task, turn: Turn) -> float:
    """Returns the reply's length beyond 200 characters, in hundreds. Reasoning counts too."""
    return max(0, len(turn.reply) - 200) / 100
