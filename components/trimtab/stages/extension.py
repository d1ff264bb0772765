"""Lets RL go on from an earlier run's checkpoint when only its budget has changed.

The budget, `rl.iterations` and `rl.env_steps`, is part of the stage's key, so DVC reruns the stage.
The run with the new key then takes over the checkpoint folder of the run with the old one.
"""

import math
from collections.abc import Mapping
from typing import Any

from trimtab.stages.context import Attempt, Context
from trimtab.stages.reruns import StageRecord
from trimtab.training.checkpoints import keep_only_newest, saved_state
from trimtab.training.state import RLState
from trimtab.utils.files import remove

_BUDGET_KEYS = ("iterations", "env_steps")


def extend_earlier_run(context: Context, last: StageRecord | None) -> Attempt | None:
    """Takes over the furthest run that differs only in its budget, or says why there is none.

    Args:
        context: The `rl` stage, which has no attempt of its own yet.
        last: The record of the stage's last finished run.
    """
    say, work = context.callback.on_message, _without_budget(context.made_from)
    runs = [
        (attempt, RLState.model_validate(stored))
        for attempt in Attempt.all(context.workspace, "rl")
        if attempt.made_from and _without_budget(attempt.made_from) == work
        if (stored := saved_state(attempt.folder))
    ]
    if usable := [run for run in runs if _fits_budget(context, *run)]:
        attempt, state = max(usable, key=lambda run: run[1].iteration)
        kind = "finished" if attempt.finished else "unfinished"
        say(
            f"Only the budget changed, so RL goes on from the {kind} run's iteration "
            f"{state.iteration}, with its optimizer."
        )
        return attempt.hand_over(context)
    if runs:
        reached = min(state.iteration for _, state in runs)
        say(f"RL starts again: the checkpoint after iteration {reached} is past the new budget.")
    elif last and _differs_only_in_budget(last, StageRecord.of(context)):
        say(
            "RL starts again: the finished run's checkpoint is not in this workspace. To train its "
            "model further instead, copy models/rl and set the copy as model.warm_start."
        )
    return None


def retire_finished_runs(context: Context) -> None:
    """Deletes the checkpoints of finished RL runs, except the last one of the newest run."""
    finished = [each for each in Attempt.all(context.workspace, "rl") if each.finished]
    finished.sort(key=lambda each: each.folder.stat().st_mtime_ns)
    if finished and context.settings.checkpoints.keep_last:
        newest = finished.pop()
        if state := saved_state(newest.folder):
            keep_only_newest(newest.folder, RLState.model_validate(state).required_folders)
        newest.retire()
    for attempt in finished:
        remove(attempt.folder)


def _fits_budget(context: Context, attempt: Attempt, state: RLState) -> bool:
    """A run fits a lower budget only if it has yet to reach it, since its end is validated."""
    assert attempt.made_from
    settings, before = context.settings.rl, attempt.made_from["settings"]["rl"]
    is_lower = any(
        (getattr(settings, key) or math.inf) < (before[key] or math.inf) for key in _BUDGET_KEYS
    )
    return not (is_lower and settings.is_budget_spent(state.iteration, state.env_steps))


def _differs_only_in_budget(last: StageRecord, now: StageRecord) -> bool:
    before, after = (_without_budget(each.model_dump()) for each in (last, now))
    return last.settings != now.settings and before == after


def _without_budget(made_from: Mapping[str, Any]) -> list[Any]:
    settings = made_from["settings"]
    rl = {key: value for key, value in settings["rl"].items() if key not in _BUDGET_KEYS}
    return [settings | {"rl": rl}, made_from["files"], made_from["inputs"]]
