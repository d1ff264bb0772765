"""Writes the training, validation and test task lists."""

from trimtab.datasets.tasks import split_tasks, write_tasks
from trimtab.stages.context import Context


def run(context: Context) -> None:
    if context.settings.is_continual:
        from trimtab.stages.continual import choose_tasks  # It imports transformers.

        lists, mix = choose_tasks(context)
        context.callback.on_message(f"Training on {mix.describe('tasks')}.")
    else:
        lists = split_tasks(context.build.make_env(), context.settings.tasks, context.callback)
    for split, tasks in lists.items():
        write_tasks(context.workspace.tasks(split), tasks)
    context.callback.on_message(
        ", ".join(f"{len(lists[split])} {split}" for split in lists) + " tasks."
    )
