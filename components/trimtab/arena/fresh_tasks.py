"""The tasks that an arena scores on. People choose by its table, so it leaves test tasks alone."""

from pathlib import Path

from trimtab.datasets.tasks import split_tasks, write_tasks
from trimtab.envs.contract import inspecting
from trimtab.hashing import digest
from trimtab.stages.context import Context


def draw_fresh_tasks(context: Context, count: int) -> Path:
    """Tasks of the validation side that are not on its list. With none to spare, that list."""
    path = context.workspace.arena / f"tasks-{digest([context.key, count])}.jsonl"
    if not path.exists():
        listed = context.tasks("validation")
        sizes = {"train": 1, "draw": 0, "validation": len(listed) + count, "test": 1}
        with inspecting(context.make_env) as env:
            drawn = split_tasks(env, context.settings.tasks.model_copy(update=sizes))["validation"]
        taken = {task.id for task in listed}
        write_tasks(path, [task for task in drawn if task.id not in taken][:count] or listed)
    return path
