"""Reads and writes files atomically, and stamps JSON records with their format version."""

import errno
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trimtab.errors import DataError, TrimtabError

FORMAT_VERSION = 1
_MIN_FREE_BYTES = 1 << 20


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yields a temporary path for a file or folder, and renames it to `target` on success.

    A crash therefore never leaves a partly written `target`.
    """
    temp_path = target.with_name(f".{target.name}.partial")
    try:
        with report_full_disk(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            remove(temp_path)
            yield temp_path
            for path in (temp_path, *temp_path.rglob("*")):
                _fsync(path)
            if target.is_dir():
                remove(target)
            temp_path.replace(target)
            _fsync(target.parent)
    finally:
        remove(temp_path)


@contextmanager
def report_full_disk(target: Path) -> Iterator[None]:
    """Raises a DataError if the block fails because the disk that holds `target` is full.

    PyTorch and safetensors raise their own errors for this, which may not name the cause.
    """
    try:
        yield
    except TrimtabError:
        raise
    except Exception as error:
        existing = next(filter(Path.exists, target.absolute().parents))
        names_full_disk = any(
            os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT)
        )
        if not names_full_disk and shutil.disk_usage(existing).free > _MIN_FREE_BYTES:
            raise
        raise DataError(
            f"The disk is full: cannot write {target}. Earlier files are intact. "
            "Free some space, then run the same command to resume."
        ) from error


def remove(path: Path) -> None:
    """Deletes a file or folder. A folder is renamed first, so a crash cannot leave part of it."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    renamed = path.with_name(f".{path.name}.removed")
    shutil.rmtree(renamed, ignore_errors=True)
    shutil.rmtree(path.rename(renamed))


def _fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_text(path: Path) -> str:
    """Reads UTF-8 or UTF-16 text, with or without a BOM, and normalises its line endings."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise DataError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str) -> None:
    """Writes `text` atomically, as UTF-8."""
    with atomic_write(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8")


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    """Writes `record` atomically, with a `format_version` key added."""
    write_text(path, _encode(record, indent=2))


def write_jsonl(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Writes one record per line atomically, each with a `format_version` key added."""
    write_text(path, "".join(map(_encode, records)))


def append_jsonl(path: Path, record: Mapping[str, Any]) -> None:
    """Appends one record with a `format_version` key added. This is not atomic."""
    with report_full_disk(path), path.open("a", encoding="utf-8") as file:
        file.write(_encode(record))


def read_json(path: Path) -> dict[str, Any]:
    """Reads a file that `write_json` wrote, and checks and removes its `format_version`."""
    return _decode(read_text(path), str(path))


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """Reads a file that `write_jsonl` wrote, and checks and removes each `format_version`."""
    lines = enumerate(read_text(path).split("\n"), start=1)
    return [_decode(line, f"{path}, line {number},") for number, line in lines if line.strip()]


def check_version(version: object, where: str) -> None:
    """Raises a DataError that names `where` unless `version` is the supported format version."""
    if version != FORMAT_VERSION:
        raise DataError(
            f"{where} has format_version {version}, and this Trimtab reads {FORMAT_VERSION}. "
            "If a newer Trimtab wrote it, upgrade."
        )


def cache_folder(name: str) -> Path:
    """Creates and returns the folder `name` under TRIMTAB_CACHE, or under the user's cache."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("TRIMTAB_CACHE") or home / "trimtab") / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _encode(record: Mapping[str, Any], indent: int | None = None) -> str:
    versioned = {"format_version": FORMAT_VERSION, **record}
    return json.dumps(versioned, indent=indent, ensure_ascii=False, allow_nan=False) + "\n"


def _decode(text: str, where: str) -> dict[str, Any]:
    try:
        record = json.loads(text)
    except json.JSONDecodeError as error:
        raise DataError(f"{where} is not valid JSON: {error.msg}.") from error
    if not isinstance(record, dict):
        raise DataError(f"{where} must hold a JSON object.")
    check_version(record.pop("format_version", None), where)
    return record
