"""The three task lists. A hash assigns each task its side, so it never changes sides."""

from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from pathlib import Path

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.datasets.records import Record, read_records
from trimtab.datasets.settings import TaskSettings
from trimtab.envs.contract import Environment
from trimtab.episodes import SPLITS, Split, Task
from trimtab.errors import DataError, SettingsError
from trimtab.utils.files import read_jsonl, write_jsonl
from trimtab.utils.hashing import digest
from trimtab.utils.plugins import describe, wrap_errors
from trimtab.utils.settings import suggest

_SIDES: dict[str, Split] = {
    "train": "train",
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    "test": "test",
}


def load_tasks(env: Environment, callback: Callback = NO_CALLBACK) -> Iterable[Task]:
    """A sequence if they are known to end."""
    if files := env.settings.task_files():
        return _read_files(env, files, callback)
    with wrap_errors(f"{env.settings.name} cannot list its tasks"):
        tasks = env.tasks()
        for note in env.notes_on_tasks():
            callback.on_message(note)
    checked = _checked(tasks, env.settings.name)
    return list(checked) if isinstance(tasks, Sequence) else checked


def _checked(tasks: Iterable[Task], name: str) -> Iterator[Task]:
    with wrap_errors(f"{name} cannot list its tasks"):
        for task in tasks:
            if not isinstance(task, Task) or not isinstance(task.id, str):
                raise DataError(f"{name} should give Tasks with a text id, and gave {task!r:.80}.")
            yield task


def _read_files(
    env: Environment, files: dict[Split | None, Path], callback: Callback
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
            callback.on_message(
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


# A generator never ends, so it counts as exhausted after this many repeats in a row.
_MAX_REPEATS = 2_000


def assign_split(task: Task, field: str, settings: TaskSettings, official: Set[object]) -> Split:
    """Training gives up a share of its tasks for a held-out list that has no `official` ones."""
    if task.split and task.split != "train":
        return task.split
    drawn = _draw_split(task, field, settings)
    return "train" if task.split and drawn in official else drawn


def _draw_split(task: Task, field: str, settings: TaskSettings) -> Split:
    fields = {**task.data, "id": task.id}
    if field not in fields:
        raise SettingsError(f"tasks.split_by: no field '{field}'. {suggest(field, [*fields])}")
    point = int(digest(fields[field]), 16) / 16**16
    # From opposite ends, so that growing one held-out share leaves the other alone.
    if point < settings.test_share:
        return "test"
    return "validation" if point >= 1 - settings.validation_share else "train"


def split_tasks(
    env: Environment, settings: TaskSettings, callback: Callback = NO_CALLBACK
) -> dict[Split, list[Task]]:
    skipped = settings.draw * settings.train
    lists = _first_tasks(env, settings, {"train": skipped + settings.train}, callback)
    return lists | {"train": _window(lists["train"], skipped, settings.train)}


def extra_held_out_tasks(
    env: Environment, settings: TaskSettings, split: Split, draw: int, count: int
) -> list[Task]:
    """Tasks of a held-out side that follow its list and the earlier draws, while there are any."""
    skipped = getattr(settings, split) + draw * count
    sizes = dict.fromkeys(SPLITS, 1) | {split: skipped + count}
    return _window(_first_tasks(env, settings, sizes, NO_CALLBACK)[split], skipped, count)


def _window(tasks: list[Task], start: int, count: int) -> list[Task]:
    if len(tasks) <= count:
        return tasks
    return [tasks[place % len(tasks)] for place in range(start, start + count)]


def _first_tasks(
    env: Environment, settings: TaskSettings, sizes: dict[Split, int], callback: Callback
) -> dict[Split, list[Task]]:
    sizes = {split: getattr(settings, split) for split in SPLITS} | sizes
    lists: dict[Split, list[Task]] = {split: [] for split in SPLITS}
    seen: set[str] = set()
    repeats = 0
    tasks, official = load_tasks(env, callback), set[object](SPLITS)
    if env.settings.tasks:  # So that no list depends on the order of a file.
        tasks = sorted(tasks, key=lambda task: digest([task.id]))
    if is_finite := isinstance(tasks, Sequence):
        official = {task.split for task in tasks}
        # A task that is listed on two sides stays held out.
        tasks = sorted(tasks, key=lambda task: (task.split != "test", task.split != "validation"))
    for task in tasks:
        repeats = repeats + 1 if task.id in seen else 0
        seen.add(task.id)
        split = assign_split(task, settings.split_by or env.split_by, settings, official)
        if not repeats and len(lists[split]) < sizes[split]:
            lists[split].append(task)
        is_exhausted = repeats > _MAX_REPEATS and not is_finite
        if is_exhausted or all(len(lists[s]) == sizes[s] for s in SPLITS):
            break
    if empty := [split for split in SPLITS if not lists[split]]:
        raise DataError(
            f"None of the environment's {len(seen)} tasks fell to the {empty[0]} list. "
            "Give it more tasks, or change tasks.validation_share and tasks.test_share."
        )
    return lists


def write_tasks(path: Path, tasks: Sequence[Task]) -> None:
    try:
        write_jsonl(path, ({"id": task.id, "data": task.data} for task in tasks))
    except (TypeError, ValueError) as error:
        raise DataError(f"A task's data cannot be stored as JSON: {error}.") from error


def read_tasks(path: Path) -> list[Task]:
    try:
        tasks = [Task(record["id"], record["data"]) for record in read_jsonl(path)]
    except KeyError as error:
        raise DataError(f"A task in {path} has no {error}.") from error
    if not tasks:
        raise DataError(f"{path} holds no task.")
    return tasks
