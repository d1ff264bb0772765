"""Loads an environment's tasks and splits them into training, validation and test lists.

A hash decides each task's split, so adding or reordering tasks never moves one to another split.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence, Set
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.datasets.records import read_records
from trimtab.datasets.settings import TaskSettings
from trimtab.envs.contract import Environment
from trimtab.episodes import SPLITS, Split, Task
from trimtab.errors import DataError, SettingsError
from trimtab.utils.files import read_jsonl, write_jsonl
from trimtab.utils.hashing import digest
from trimtab.utils.plugins import describe, wrap_errors
from trimtab.utils.settings import suggest

_SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_WRAPPERS = {"data", "tasks", "rows", "records", "items", "examples", "results", *_SPLIT_NAMES}
_TOTALS = ("total", "total:", "totals", "grand total")
# An endless task generator counts as exhausted after this many repeated tasks in a row.
_MAX_REPEATS = 2_000


def load_tasks(env: Environment, callback: Callback = NO_CALLBACK) -> Iterable[Task]:
    """Returns the tasks in the `env.tasks` files, or else the environment's own.

    The result is a Sequence if it is known to be finite, and otherwise an iterator that may be
    endless. `callback` is told about any tasks that are left out.
    """
    if files := env.settings.task_files():
        return _read_files(env, files, callback)
    with wrap_errors(f"{env.settings.name} cannot list its tasks"):
        tasks = env.tasks()
        for note in env.notes_on_tasks():
            callback.on_message(note)
    checked = _check_tasks(tasks, env.settings.name)
    return list(checked) if isinstance(tasks, Sequence) else checked


def describe_task_files(env: Environment, callback: Callback) -> None:
    """Tells `callback` what a run would say of the `env.tasks` files, and the fields of each."""
    files = env.settings.task_files()
    _read_files(env, files, callback)
    for path in files.values():
        names = ", ".join(map(repr, next(read_records(path.expanduser())).read()))
        callback.on_message(f"The first task of {path} has the fields {names:.300}.")


def _check_tasks(tasks: Iterable[Task], name: str) -> Iterator[Task]:
    with wrap_errors(f"{name} cannot list its tasks"):
        for task in tasks:
            if not isinstance(task, Task) or not isinstance(task.id, str):
                raise DataError(
                    f"{name} should return Tasks with a string id, but returned {task!r:.80}."
                )
            yield task


def _read_files(
    env: Environment, files: dict[Split | None, Path], callback: Callback
) -> list[Task]:
    tasks: list[Task] = []
    first_with_id: dict[str, tuple[Task, str]] = {}
    for split, path in files.items():
        count_before, left_out = len(tasks), list[int]()
        for line, fields in _read_fields(path, callback):
            where = f"{path}, line {line}"
            try:
                task = _read_task(env, fields, split)
            except Exception as error:
                raise DataError(f"{where}: {describe(error)}.") from error
            if task is None:
                left_out.append(line)
                continue
            first, first_where = first_with_id.setdefault(task.id, (task, where))
            if str(task.data.get("id")) == task.id and first.data != task.data:
                raise DataError(
                    f"{where}: the id {task.id} is that of another task, at {first_where}."
                )
            tasks.append(task)
        if len(tasks) == count_before:
            raise DataError(f"{path} holds no task{' that is complete' if left_out else ''}.")
        if left_out:
            lines = ", ".join(map(str, left_out[:10]))
            callback.on_message(
                f"Left out {len(left_out)} incomplete records of {path}: line {lines}."
            )
    return tasks


def _read_fields(path: Path, callback: Callback) -> list[tuple[int, dict[str, Any]]]:
    """Returns the line and the fields of each record, after checking that they are all tasks."""
    records = []
    for record in read_records(path.expanduser(), callback):
        try:
            if not isinstance(fields := record.read(), dict):
                raise DataError("a task should be an object of fields")
        except DataError as error:
            raise DataError(f"{path}, line {record.line}: {error}.") from error
        records.append((record.line, fields))
    if len(records) == 1 and _holds_many_tasks(records[0][1]):
        raise DataError(
            f"{path} is one object that wraps its tasks. Save them as a JSON list, or one a line."
        )
    if len(records) > 2:
        _check_outer_rows(records, path, callback)
    return records


def _holds_many_tasks(fields: dict[str, Any]) -> bool:
    """Says whether an object has tasks under a key such as `data`, or is a table by its columns."""
    lists = [value for name, value in fields.items() if _plain(name) in _WRAPPERS]
    return "id" not in fields and any(map(_are_alike, [list(fields.values()), *lists]))


def _are_alike(items: Any) -> bool:
    """Says whether this is a list of several objects that have the same keys."""
    if not isinstance(items, list) or len(items) < 2:
        return False
    return all(isinstance(each, dict) and each.keys() == items[0].keys() for each in items)


def _check_outer_rows(
    records: list[tuple[int, dict[str, Any]]], path: Path, callback: Callback
) -> None:
    """Warns of what spreadsheets have around their data: units above, totals or notes below."""
    filled = Counter(name for _, fields in records for name in fields if fields[name] != "")
    totals = [
        line for line, fields in records if _plain(next(iter(fields.values()), "")) in _TOTALS
    ]
    for line, fields in (records[0], records[-1]):
        # These are the cells that only this row leaves empty.
        empty = [k for k, v in fields.items() if v == "" and filled[k] == len(records) - 1]
        if empty or totals == [line]:
            oddity = f"without {', '.join(empty)}" if empty else "that starts with 'Total'"
            callback.on_message(
                f"{path}, line {line}, is the only record {oddity}. "
                "If it holds units, totals or a note instead of a task, delete it."
            )


def _read_task(env: Environment, fields: dict[str, Any], split: Split | None) -> Task | None:
    # The columns id, split and type are recognised in any letter case.
    fields = {_plain(k) if _plain(k) in ("id", "split") else k: v for k, v in fields.items()}
    split_name = _plain(str(fields.pop("split", None) or ""))
    if split_name and split_name not in _SPLIT_NAMES and not split:
        raise DataError(f"its split is '{split_name}', and should be train, validation or test")
    if not (task := env.read_task(fields)):
        return None
    # The column also keeps its own name, since the environment may read it and the id may hash it.
    types = [value for name, value in task.data.items() if _plain(name) == "type"]
    return replace(
        task,
        data=task.data if "type" in task.data or not types else {**task.data, "type": types[0]},
        split=split or _SPLIT_NAMES.get(split_name) or task.split,
    )


def _plain(name: object) -> str:
    return str(name).strip().lower()


def _assign_split(
    task: Task, field: str, settings: TaskSettings, official_splits: Set[object]
) -> Split:
    """Returns a task's split.

    An official split is kept. But if a held-out split has no official tasks, it takes its share
    from the official training tasks.
    """
    if task.split and task.split != "train":
        return task.split
    hashed = _split_by_hash(task, field, settings)
    return "train" if task.split and hashed in official_splits else hashed


def _split_by_hash(task: Task, field: str, settings: TaskSettings) -> Split:
    fields = {**task.data, "id": task.id}
    if field not in fields:
        raise SettingsError(f"tasks.split_by: no field '{field}'. {suggest(field, [*fields])}")
    point = int(digest(fields[field]), 16) / 16**16
    # The held-out shares come from opposite ends, so that growing one does not change the other.
    if point < settings.test_share:
        return "test"
    return "validation" if point >= 1 - settings.validation_share else "train"


def split_tasks(
    env: Environment, settings: TaskSettings, callback: Callback = NO_CALLBACK
) -> dict[Split, list[Task]]:
    """Returns the training, validation and test lists, each up to its size in `settings`."""
    skipped = settings.draw * settings.train
    lists = _fill_splits(env, settings, {"train": skipped + settings.train}, callback)
    return lists | {"train": _cyclic_slice(lists["train"], skipped, settings.train)}


def extra_held_out_tasks(
    env: Environment, settings: TaskSettings, split: Split, draw: int, count: int
) -> list[Task]:
    """Returns held-out tasks that come after the split's usual list, wrapping around at the end.

    Args:
        env: The environment whose tasks are split.
        settings: The sizes and shares of the usual lists.
        split: `validation` or `test`.
        draw: Which block of `count` tasks to return, from 0.
        count: The maximum number of tasks.
    """
    skipped = getattr(settings, split) + draw * count
    sizes = dict.fromkeys(SPLITS, 1) | {split: skipped + count}
    return _cyclic_slice(_fill_splits(env, settings, sizes, NO_CALLBACK)[split], skipped, count)


def find_tasks(env: Environment, ids: Sequence[str], listed: Iterable[Task]) -> dict[str, Task]:
    """Returns the tasks with these ids that are `listed`, or in the environment's finite list."""
    known = {task.id: task for task in listed}
    if set(ids) - known.keys() and isinstance(tasks := load_tasks(env), Sequence):
        known |= {task.id: task for task in tasks}
    return {id: known[id] for id in ids if id in known}


def alternate_parts(tasks: Sequence[Task]) -> list[Task]:
    """Orders a mixture's tasks so that its parts take turns, while each has any left."""
    ranks = defaultdict[str, Iterator[int]](itertools.count)
    return sorted(tasks, key=lambda task: next(ranks[task.part]))


def _cyclic_slice(tasks: list[Task], start: int, count: int) -> list[Task]:
    if len(tasks) <= count:
        return tasks
    return [tasks[index % len(tasks)] for index in range(start, start + count)]


def _fill_splits(
    env: Environment, settings: TaskSettings, sizes: dict[Split, int], callback: Callback
) -> dict[Split, list[Task]]:
    """Returns the first tasks of each split. `sizes` overrides the list sizes in `settings`."""
    sizes = {split: getattr(settings, split) for split in SPLITS} | sizes
    lists: dict[Split, list[Task]] = {split: [] for split in SPLITS}
    seen: set[str] = set()
    repeats = 0
    tasks, official_splits = load_tasks(env, callback), set[object](SPLITS)
    if env.settings.tasks:  # Sort by hash, so that the order of the file does not matter.
        tasks = sorted(tasks, key=lambda task: digest([task.id]))
    if is_finite := isinstance(tasks, Sequence):
        official_splits = {task.split for task in tasks}
        # A task that is listed in two splits stays held out.
        tasks = sorted(tasks, key=lambda task: (task.split != "test", task.split != "validation"))
    for task in tasks:
        repeats = repeats + 1 if task.id in seen else 0
        seen.add(task.id)
        split = _assign_split(task, settings.split_by or env.split_by, settings, official_splits)
        if not repeats and len(lists[split]) < sizes[split]:
            lists[split].append(task)
        is_exhausted = repeats > _MAX_REPEATS and not is_finite
        if is_exhausted or all(len(lists[s]) == sizes[s] for s in SPLITS):
            break
    if empty := [split for split in SPLITS if not lists[split]]:
        raise DataError(
            f"None of the environment's {len(seen)} tasks was assigned to the {empty[0]} list. "
            "Give it more tasks, or change tasks.validation_share and tasks.test_share."
        )
    return lists


def write_tasks(path: Path, tasks: Sequence[Task]) -> None:
    """Writes each task's id and data as one line of JSON."""
    try:
        write_jsonl(path, map(_as_record, tasks))
    except (TypeError, ValueError) as error:
        raise DataError(f"A task's data cannot be stored as JSON: {error}.") from error


def _as_record(task: Task) -> dict[str, Any]:
    return {"id": task.id, "data": task.data} | ({"part": task.part} if task.part else {})


def read_tasks(path: Path) -> list[Task]:
    """Reads a task list that `write_tasks` wrote."""
    try:
        tasks = [
            Task(each["id"], each["data"], part=each.get("part", "")) for each in read_jsonl(path)
        ]
    except KeyError as error:
        raise DataError(f"A task in {path} has no {error}.") from error
    if not tasks:
        raise DataError(f"{path} holds no task.")
    return tasks
