"""Text-to-SQL on GeoQuery: the agent queries a SQLite database, then submits its last result."""

import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from trimtab.envs.contract import Environment, EnvSettings, Observation, Step
from trimtab.episodes import Split, Task
from trimtab.errors import DataError
from trimtab.utils.files import read_text
from trimtab.utils.hashing import digest

Rows = list[tuple[Any, ...]]

DATABASE = "geography-db.added-in-2020.sqlite"
QUESTIONS: dict[Split, str] = {
    "train": "geography.uw.train.txt",
    "validation": "geography.uw.dev.txt",
    "test": "geography.uw.test.txt",
}
SUBMIT = "submit"

_SEPARATOR = "|||"
_SHOWN_ROWS = 3
_SHOWN_CHARACTERS = 80
_MAX_VALUE_BYTES = 4096
_MAX_COLUMNS = 32
_DIGITS = 12
_INSTRUCTIONS_PER_CHECK = 10_000
_READ_ONLY_OPERATIONS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
}
_TABLE_PREFIX = re.compile(r"\b[a-z_]+\.(?=[a-z_])")


class SqlSettings(EnvSettings):
    data: Path = Path("data/geoquery")
    """The folder that `trimtab data fetch geoquery` filled."""
    seconds: PositiveFloat = 2.0
    """How long one query may run."""
    max_rows: PositiveInt = 1000
    """A query that gives more rows than this fails."""

    def files(self) -> list[Path]:
        return [self.data / name for name in (DATABASE, *QUESTIONS.values())]


class QueryError(Exception):
    """A query failed or passed a limit. The agent reads the message."""


@dataclass(frozen=True)
class Database:
    """A SQLite file that answers read-only queries, within limits on time and rows."""

    path: Path
    seconds: float
    max_rows: int

    def query(self, sql: str) -> Rows:
        """Runs one statement and returns its rows, or raises QueryError."""
        deadline = time.monotonic() + self.seconds
        with closing(self._connect()) as connection:
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, _MAX_VALUE_BYTES)
            connection.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, _MAX_COLUMNS)
            # A read-only file would still allow ATTACH and VACUUM INTO, which write other files.
            connection.set_authorizer(_allow_reading_only)
            connection.set_progress_handler(
                lambda: time.monotonic() > deadline, _INSTRUCTIONS_PER_CHECK
            )
            try:
                rows = connection.execute(sql).fetchmany(self.max_rows + 1)
            except (sqlite3.Error, ValueError) as error:
                is_late = time.monotonic() > deadline
                raise QueryError(f"over {self.seconds:g} s" if is_late else str(error)) from error
        if len(rows) > self.max_rows:
            raise QueryError(f"over {self.max_rows} rows")
        return rows

    def schema(self) -> str:
        """Returns one line for each table, as `table(column, column)`."""
        columns = (
            "SELECT t.name, group_concat(c.name, ', ') FROM sqlite_master t, "
            "pragma_table_info(t.name) c WHERE t.type = 'table' GROUP BY t.name"
        )
        try:
            with closing(self._connect()) as connection:
                return "\n".join(f"{name}({names})" for name, names in connection.execute(columns))
        except sqlite3.Error as error:
            raise DataError(f"Cannot read {self.path} as a SQLite database: {error}.") from error

    def _connect(self) -> sqlite3.Connection:
        return sqlite3.connect(f"{self.path.resolve().as_uri()}?mode=ro", uri=True)


def _allow_reading_only(operation: int, *_: object) -> int:
    return sqlite3.SQLITE_OK if operation in _READ_ONLY_OPERATIONS else sqlite3.SQLITE_DENY


class Sql(Environment):
    """The agent wins when the set of rows that it submits equals the reference query's."""

    Settings = SqlSettings
    settings: SqlSettings
    in_process = True

    def __init__(self, settings: SqlSettings) -> None:
        super().__init__(settings)
        self._folder = settings.data.expanduser()
        if missing := [path for path in settings.files() if not path.expanduser().is_file()]:
            raise DataError(f"There is no {missing[0]}. Run `trimtab data fetch geoquery`.")
        self._database = Database(self._folder / DATABASE, settings.seconds, settings.max_rows)

    @property
    def instructions(self) -> str:
        return (
            "Answer the question with a SQLite query on these tables. You see its rows or its "
            f"error, and may try again. The action {SUBMIT} gives the last rows as your answer.\n"
            + self._database.schema()
        )

    def tasks(self) -> list[Task]:
        usable, _ = self._questions
        # The files group similar questions, and SFT clones the first training tasks.
        return sorted(usable.values(), key=lambda task: task.id)

    def read_task(self, record: dict[str, Any]) -> Task | None:
        """Leaves out a record of `env.tasks` whose reference query fails or finds nothing."""
        named = {name.lower(): value for name, value in record.items()}
        if not {"question", "sql"} <= named.keys():
            raise DataError(f"it needs question and sql, and has: {', '.join(record)}")
        fields = {name: str(named[name] or "") for name in ("question", "sql")}
        task = super().read_task(record | fields)
        return task if task and fields["question"].strip() and not self._flaw(task) else None

    def notes_on_tasks(self) -> list[str]:
        _, left_out = self._questions
        return [
            f"Left out {len(lines)} of the questions in {name}, because {reason}: "
            f"line {', '.join(map(str, lines))}."
            for (name, reason), lines in left_out.items()
        ]

    def reset(self, task: Task, seed: int) -> Observation:
        self._reference: str = task.data["sql"]
        self._expected = _as_set(self._database.query(self._reference))
        self._rows: Rows | None = None
        return Observation(task.data["question"])

    def step(self, action: str) -> Step:
        if action.strip().lower() == SUBMIT:
            won = self._is_correct(self._rows)
            return Step(Observation("Submitted."), float(won), done=True, success=won)
        try:
            self._rows = self._database.query(action)
        except QueryError as error:
            self._rows = None
            return Step(Observation(f"Error: {str(error)[:_SHOWN_CHARACTERS]}"))
        return Step(Observation(_describe(self._rows)))

    def identify_state(self) -> str:
        """Only the rows that `submit` would give matter. After an error there are none."""
        return "no result" if self._rows is None else digest(sorted(map(repr, _as_set(self._rows))))

    def expert_action(self) -> str:
        """Returns the reference query, without table prefixes where that gives the same rows."""
        if self._is_correct(self._rows):
            return SUBMIT
        shorter = _TABLE_PREFIX.sub("", self._reference)
        try:
            return shorter if self._is_correct(self._database.query(shorter)) else self._reference
        except QueryError:
            return self._reference

    def _is_correct(self, rows: Rows | None) -> bool:
        return rows is not None and _as_set(rows) == self._expected

    @cached_property
    def _questions(self) -> tuple[dict[str, Task], dict[tuple[str, str], list[int]]]:
        """Returns the usable tasks by id, and the line numbers of the rest by file and reason."""
        self._database.schema()  # A damaged database is an error, not a flaw of every question.
        usable: dict[str, Task] = {}
        left_out = defaultdict[tuple[str, str], list[int]](list)
        # Test questions come first, so that one which is in two files stays held out.
        for split, name in reversed(QUESTIONS.items()):
            for line, task in _read_questions(self._folder / name, split):
                if reason := "they repeat another" if task.id in usable else self._flaw(task):
                    left_out[name, reason].append(line)
                else:
                    usable[task.id] = task
        return usable, left_out

    def _flaw(self, task: Task) -> str | None:
        try:
            rows = self._database.query(task.data["sql"])
        except QueryError:
            return "their reference query fails, or passes env.seconds or env.max_rows"
        # Any query that finds nothing would win such a task.
        has_value = any(value is not None for row in rows for value in row)
        return None if has_value else "their reference query gives no rows"


def _as_set(rows: Rows) -> set[tuple[Any, ...]]:
    """Rounds fractions, whose last digits depend on the order in which a query computes them."""

    def rounded(value: Any) -> Any:
        is_fraction = isinstance(value, float) and not value.is_integer()
        return float(f"{value:.{_DIGITS}g}") if is_fraction else value

    return {tuple(map(rounded, row)) for row in rows}


def _read_questions(path: Path, split: Split) -> Iterator[tuple[int, Task]]:
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not line.strip():
            continue
        question, _, sql = map(str.strip, line.partition(_SEPARATOR))
        if not (question and sql):
            raise DataError(f"{path}, line {number}, should be `question {_SEPARATOR} SQL`.")
        data = {"question": question, "sql": sql.rstrip("; ")}
        yield number, Task(digest(question.lower().split()), data, split)


def _describe(rows: Rows) -> str:
    if not rows:
        return "No rows."
    shown = "; ".join(", ".join(map(str, row)) for row in rows[:_SHOWN_ROWS])[:_SHOWN_CHARACTERS]
    more = len(rows) - _SHOWN_ROWS
    return f"Rows: {shown}" + (f" and {more} more" if more > 0 else "")
