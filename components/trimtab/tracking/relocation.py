"""Points the embedded MLflow database at its workspace's present folder, after a move or a copy.

MLflow stores the absolute address of every artifact, and has no call that changes one.
"""

import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from trimtab.errors import DataError
from trimtab.utils.files import atomic_write

ARTIFACTS = "artifacts"
_ADDRESS_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_BUSY_SECONDS = 60


def local_path(address: str) -> Path | None:
    """Returns the path of a `file:` address, or None for any other kind."""
    parts = urlsplit(address)
    return Path(url2pathname(parts.path)) if parts.scheme == "file" else None


def repoint_artifacts(database: Path) -> None:
    """Makes a workspace's database refer to the artifacts folder beside it, and to no other.

    The addresses change in one transaction, and last, so a crash only repeats the work.
    """
    here = database.with_name(ARTIFACTS).resolve()
    try:
        with closing(sqlite3.connect(database, timeout=_BUSY_SECONDS)) as connection, connection:
            rows = connection.execute("select distinct artifact_location from experiments")
            folders = [local_path(address or "") for (address,) in rows]
            previous = [
                each for each in folders if each and each.name == ARTIFACTS and each != here
            ]
            for folder in previous:
                runs = connection.execute("select run_uuid from runs").fetchall()
                if count := sum(_copy_missing(folder / run, here / run) for (run,) in runs):
                    print(
                        f"Copied {count} of this workspace's MLflow files from {folder}.",
                        file=sys.stderr,
                    )
            for folder in previous:
                _replace_prefix(connection, folder.as_uri(), here.as_uri())
                _replace_prefix(connection, str(folder), str(here))  # As MLflow's UI writes them.
    except sqlite3.Error as error:
        raise DataError(
            f"Cannot update the artifacts' addresses in {database}: {error}."
        ) from error


def _copy_missing(source: Path, target: Path) -> int:
    """Copies the files that `target` lacks, and returns their number.

    Under the first release, a run in a moved or copied workspace wrote to the old folder.
    """
    count = 0
    for file in filter(Path.is_file, source.rglob("*")):
        if not (copy := target / file.relative_to(source)).exists():
            with atomic_write(copy) as draft:
                shutil.copyfile(file, draft)
            count += 1
    return count


def _replace_prefix(connection: sqlite3.Connection, old: str, new: str) -> None:
    for table, column in _ADDRESS_COLUMNS:
        connection.execute(
            f"update {table} set {column} = :new || substr({column}, length(:old) + 1) "
            f"where substr({column} || '/', 1, length(:old) + 1) = :old || '/'",
            {"old": old, "new": new},
        )
