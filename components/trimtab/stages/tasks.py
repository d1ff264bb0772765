"""Writes the training, validation and test task lists."""

from trimtab.datasets.tasks import write_tasks
from trimtab.stages.context import Context


def run(context: Context) -> None:
    if context.settings.is_continual:
        from trimtab.stages.continual import choose_tasks  # It imports transformers.

        lists, mix = choose_tasks(context)
        context.callback.on_message(f"Training on {mix.describe('tasks')}.")
    else:
        lists = context.build.task_lists()
    for split, tasks in lists.items():
        write_tasks(context.workspace.tasks(split), tasks)
    for name in context.settings.parts:
        counts = (f"{sum(task.part == name for task in lists[each])} {each}" for each in lists)
        context.callback.on_message(f"{name and f'{name}: '}{', '.join(counts)} tasks.")
