"""Files that are whole or absent after a crash, and that say which format they are in."""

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
_NO_ROOM_BYTES = 1 << 20


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yields a path to build a file or folder at, and gives it `target`'s name once it is whole."""
    draft = target.with_name(f".{target.name}.partial")
    try:
        with report_full_disk(target):
            target.parent.mkdir(parents=True, exist_ok=True)
            remove(draft)
            yield draft
            for path in (draft, *draft.rglob("*")):
                _flush(path)
            if target.is_dir():
                remove(target)
            draft.replace(target)
            _flush(target.parent)
    finally:
        remove(draft)


@contextmanager
def report_full_disk(target: Path) -> Iterator[None]:
    """PyTorch and safetensors report a full disk in words of their own, or in none."""
    try:
        yield
    except TrimtabError:
        raise
    except Exception as error:
        existing = next(filter(Path.exists, target.absolute().parents))
        said = any(os.strerror(number) in str(error) for number in (errno.ENOSPC, errno.EDQUOT))
        if not said and shutil.disk_usage(existing).free > _NO_ROOM_BYTES:
            raise
        raise DataError(
            f"The disk is full: cannot write {target}. All that was written before is intact. "
            "Make room, and the same command goes on from there."
        ) from error


def remove(path: Path) -> None:
    """Deletes a file or folder, never leaving half a folder under its name."""
    if not path.is_dir():
        path.unlink(missing_ok=True)
        return
    doomed = path.with_name(f".{path.name}.removed")
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(path.rename(doomed))


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_text(path: Path) -> str:
    """Text as editors save it: UTF-8 or UTF-16, with or without a BOM, with any line ending."""
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise DataError(f"{path} is not UTF-8 text (byte {error.start}). Save it so.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as draft:
        draft.write_text(text, encoding="utf-8")


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    write_text(path, _encode(record, indent=2))


def write_jsonl(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(map(_encode, records)))


def append_jsonl(path: Path, record: Mapping[str, Any]) -> None:
    with report_full_disk(path), path.open("a", encoding="utf-8") as file:
        file.write(_encode(record))


def read_json(path: Path) -> dict[str, Any]:
    return _decode(read_text(path), str(path))


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    lines = enumerate(read_text(path).split("\n"), start=1)
    return [_decode(line, f"{path}, line {number},") for number, line in lines if line.strip()]


def check_version(version: object, where: str) -> None:
    if version != FORMAT_VERSION:
        raise DataError(
            f"{where} has format_version {version}, and this Trimtab reads {FORMAT_VERSION}. "
            "If a newer Trimtab wrote it, upgrade."
        )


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


def cache_folder(name: str) -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("TRIMTAB_CACHE") or home / "trimtab") / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
