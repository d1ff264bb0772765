"""Where tasks come from: the environment, or the files that `env.tasks` names."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from trimtab.datasets.records import Record, read_records
from trimtab.envs.contract import Environment
from trimtab.episodes import Split, Task
from trimtab.errors import DataError
from trimtab.reporting import SILENT, Reporter
from trimtab.user_code import describe, explaining

_SIDES: dict[str, Split] = {
    "train": "train",
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    "test": "test",
}


def tasks_of(env: Environment, reporter: Reporter = SILENT) -> Iterable[Task]:
    """A sequence if they are known to end."""
    if files := env.settings.task_files():
        return _read_files(env, files, reporter)
    with explaining(f"{env.settings.name} cannot list its tasks"):
        tasks = env.tasks()
    checked = _checked(tasks, env.settings.name)
    return list(checked) if isinstance(tasks, Sequence) else checked


def _checked(tasks: Iterable[Task], name: str) -> Iterator[Task]:
    with explaining(f"{name} cannot list its tasks"):
        for task in tasks:
            if not isinstance(task, Task) or not isinstance(task.id, str):
                raise DataError(f"{name} should give Tasks with a text id, and gave {task!r:.80}.")
            yield task


def _read_files(
    env: Environment, files: dict[Split | None, Path], reporter: Reporter
) -> list[Task]:
    tasks: list[Task] = []
    first_with_id: dict[str, tuple[Task, str]] = {}
    for split, path in files.items():
        count_before, left_out = len(tasks), list[int]()
        for record in read_records(path.expanduser()):
            where = f"{path}, line {record.line}"
            try:
                task = _read_task(env, record, split)
            except Exception as error:
                raise DataError(f"{where}: {describe(error)}.") from error
            if task is None:
                left_out.append(record.line)
                continue
            first, there = first_with_id.setdefault(task.id, (task, where))
            if str(task.data.get("id")) == task.id and first.data != task.data:
                raise DataError(f"{where}: the id {task.id} is that of another task, at {there}.")
            tasks.append(task)
        if len(tasks) == count_before:
            raise DataError(f"{path} holds no task{' that is complete' if left_out else ''}.")
        if left_out:
            lines = ", ".join(map(str, left_out[:10]))
            reporter.message(
                f"Left out {len(left_out)} incomplete records of {path}: line {lines}."
            )
    return tasks


def _read_task(env: Environment, record: Record, split: Split | None) -> Task | None:
    fields = record.read()
    if not isinstance(fields, dict):
        raise DataError("a task should be an object of fields")
    # These two columns are ours, in any letter case.
    fields = {k.lower() if k.lower() in ("id", "split") else k: v for k, v in fields.items()}
    side = str(fields.pop("split", None) or "").strip().lower()
    if side and side not in _SIDES and not split:
        raise DataError(f"its split is '{side}', and should be train, validation or test")
    task = env.read_task(fields)
    return task and replace(task, split=split or _SIDES.get(side) or task.split)
