"""Writes the training, validation and test task lists."""

from trimtab.datasets.tasks import split_tasks, write_tasks
from trimtab.stages.context import Context


def run(context: Context) -> None:
    lists = split_tasks(context.build.make_env(), context.settings.tasks, context.callback)
    for split, tasks in lists.items():
        write_tasks(context.workspace.tasks(split), tasks)
    context.callback.on_message(
        ", ".join(f"{len(lists[split])} {split}" for split in lists) + " tasks."
    )
