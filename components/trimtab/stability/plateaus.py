"""Runs with nothing left to learn from: the task is solved, or the run has stalled."""

from trimtab.stability.diagnostics import mean
from trimtab.stability.events import Event
from trimtab.stability.signs import Records

_FLAT_WHEN_SOLVED = 0.8
_FLAT_WHEN_STALLED = 0.9
_ALWAYS_FAILING = 0.05


def find_plateau(records: Records, solved_success: float) -> Event | None:
    """Success alone does not solve a task: while returns differ, there is more to learn."""
    success, flat = (mean(each[name] for each in records) for name in ("success", "flat_share"))
    share = "No group" if flat == 1 else f"Only {1 - flat:.0%} of the groups"
    finding = f"{share} had episodes of different return in the last {len(records)} iterations"
    if success >= solved_success and flat >= _FLAT_WHEN_SOLVED:
        tasks = "all tasks" if success == 1 else f"{success:.1%} of the tasks"
        return Event("solved", f"{finding}: {tasks} succeed. Use harder tasks to go further.")
    # Failures in groups that have contrast are still being learned from.
    if flat < 1 and (flat < _FLAT_WHEN_STALLED or flat - success < _ALWAYS_FAILING):
        return None
    if success <= 1 - flat:
        cause = (
            f"{'nearly ' if success else ''}all tasks fail. "
            "Use a stronger warm start, easier tasks or more rollout.max_turns"
        )
    else:
        cause = (
            f"each task always succeeds or always fails ({success:.0%} succeed). "
            "Raise rollout.temperature, rl.group_size or rl.entropy_coef"
        )
    return Event("stall", f"{finding}: {cause}.")
