"""Read-only access to GeoQuery's database."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

DATA = Path(__file__).parent / "data/geoquery"
MAX_SECONDS = 2
MAX_ROWS = 1000
READING = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)


class QueryError(Exception):
    """A query failed, or passed a limit."""


def connect() -> closing[sqlite3.Connection]:
    path = DATA.resolve() / "geography-db.added-in-2020.sqlite"
    return closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True))


def query(sql: str) -> list[tuple]:
    """Runs a model's query. It may only read, and only for a moment."""
    deadline = time.monotonic() + MAX_SECONDS
    with connect() as database:
        database.set_authorizer(lambda action, *_: 0 if action in READING else sqlite3.SQLITE_DENY)
        database.set_progress_handler(lambda: time.monotonic() > deadline, 10_000)
        try:
            rows = database.execute(sql).fetchmany(MAX_ROWS + 1)
        except (sqlite3.Error, ValueError) as error:
            raise QueryError(str(error)[:80]) from error
    if len(rows) > MAX_ROWS:
        raise QueryError(f"over {MAX_ROWS} rows")
    return rows


with connect() as database:
    tables = database.execute(
        "SELECT t.name || '(' || group_concat(c.name, ', ') || ')' FROM sqlite_master t, "
        "pragma_table_info(t.name) c WHERE t.type = 'table' GROUP BY t.name"
    )
    SCHEMA = "\n".join(line for (line,) in tables)
