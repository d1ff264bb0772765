"""Fixes the three task lists."""

from trimtab.datasets.tasks import split_tasks, write_tasks
from trimtab.stages.context import Context


def run(context: Context) -> None:
    lists = split_tasks(context.make_env(), context.settings.tasks, context.reporter)
    for split, tasks in lists.items():
        write_tasks(context.workspace.tasks(split), tasks)
    context.reporter.message(
        ", ".join(f"{len(lists[split])} {split}" for split in lists) + " tasks."
    )
