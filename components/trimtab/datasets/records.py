"""Streams the records of a JSON, JSONL or CSV file (optionally gzipped) or a Parquet file."""

import base64
import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, TextIO

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.datasets.tables import NOT_UTF8, read_rows
from trimtab.errors import DataError

MAX_CHARACTERS = 4_000_000
MAX_DEPTH = 64
IMAGE_FIELDS = ("images", "image")

_CHUNK = 1 << 18
_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+(?:"|\\?\Z)|[][{},]', re.DOTALL)
_INDEX = re.compile(r"__index_level_\d+__")  # pandas adds this column to a filtered frame.
_TOO_LARGE = f"too_large: over {MAX_CHARACTERS:,} characters"
_TOO_DEEP = f"too_deep: nested more than {MAX_DEPTH} times"


class RecordError(DataError):
    """One record is unusable. The message has the form `reason: details`."""


@dataclass(frozen=True)
class Record:
    """Holds one record of a file, which is parsed only when it is read."""

    line: int
    """The line on which the record starts, or its row in Parquet, counted from 1."""
    _content: Any

    def read(self) -> Any:
        """Returns the parsed record, or raises a RecordError."""
        if isinstance(self._content, RecordError):
            raise self._content
        return parse_json(self._content) if isinstance(self._content, str) else self._content


def parse_json(text: str) -> Any:
    """Parses JSON within the size and depth limits.

    NaN, pandas' missing value, becomes None. An infinity, which cannot be stored, becomes text.
    """
    if len(text) > MAX_CHARACTERS:
        raise RecordError(_TOO_LARGE)
    depth = 0
    for token in _TOKEN.finditer(text) if text.count("[") + text.count("{") > MAX_DEPTH else ():
        if (depth := depth + _depth_change(token)) > MAX_DEPTH:
            raise RecordError(_TOO_DEEP)
    try:
        value = json.loads(text, parse_constant=lambda name: None if name == "NaN" else name)
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except UnicodeError:
        raise RecordError(NOT_UTF8) from None
    except ValueError as error:
        if text.lstrip().startswith(("#", "//", "/*")):
            raise RecordError("not_json: JSON has no comments, so delete this one") from None
        raise RecordError(f"not_json: {getattr(error, 'msg', error)}") from None
    return value


def _depth_change(token: re.Match[str]) -> int:
    return {"[": 1, "{": 1, "]": -1, "}": -1}.get(token.string[token.start()], 0)


def read_records(path: Path, callback: Callback = NO_CALLBACK) -> Iterator[Record]:
    """Yields a file's records, detecting the format from its contents.

    An unreadable file raises a DataError here. A bad record raises only in `Record.read`.
    `callback` is told about anything that is skipped, such as a title above a table.
    """
    try:
        with path.open("rb") as raw:
            magic = raw.peek(4)[:4]
            if magic == b"PAR1":
                yield from _parquet_rows(path, callback)
                return
            stream: Any = gzip.open(raw) if magic[:2] == b"\x1f\x8b" else raw  # noqa: SIM115
            is_utf16 = stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
            encoding = "utf-16" if is_utf16 else "utf-8-sig"
            text = io.TextIOWrapper(stream, encoding, "surrogateescape")
            yield from _text_records(text, path, callback)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', 0) or error}.") from error


def records_with_images(path: Path) -> Iterator[Record]:
    """Yields the records that may have one of `IMAGE_FIELDS`, without parsing the others."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    with suppress(OSError, pa.ArrowException):
        if not set(map(str.lower, pq.read_schema(path).names)) & set(IMAGE_FIELDS):
            return
    for record in read_records(path):
        if not isinstance(record._content, str) or '"image' in record._content.lower():
            yield record


def _text_records(text: TextIO, path: Path, callback: Callback) -> Iterator[Record]:
    start = text.read(_CHUNK)
    head = start.lstrip()
    text.seek(0)
    first, _, rest = head.partition("\n")
    if "\0" in head:
        raise DataError(
            f"{path} has NUL bytes, so it is not JSON, JSONL, CSV or Parquet, nor a gzip of one."
        )
    if head.startswith("```"):
        raise DataError(f"{path} starts with a Markdown code fence. Delete the lines with ```.")
    suffixes = set(map(str.lower, path.suffixes))
    has_jsonl_suffix = bool({".jsonl", ".ndjson"} & suffixes)
    if not head.startswith(("[", "{")):
        is_json = has_jsonl_suffix or ".json" in suffixes
        return _json_lines(text) if is_json else _table_rows(text, path, start, callback)
    is_first_line_balanced = sum(map(_depth_change, _TOKEN.finditer(first))) == 0
    if head.startswith("["):
        return (
            _json_lines(text)
            if is_first_line_balanced and rest.strip()
            else _json_values(text, path, 1)
        )
    is_multiline = not is_first_line_balanced and (first.strip() == "{" or not has_jsonl_suffix)
    return _json_values(text, path, 0) if is_multiline else _json_lines(text)


def _json_lines(text: TextIO) -> Iterator[Record]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 2), ""), start=1):
        if len(line.removesuffix("\n")) > MAX_CHARACTERS:
            while line and not line.endswith("\n"):
                line = text.readline(_CHUNK)
            yield Record(number, RecordError(_TOO_LARGE))
        elif line := line.strip().removeprefix("\ufeff"):  # Concatenated files each have a BOM.
            yield Record(number, line)


def _json_values(text: TextIO, path: Path, level: int) -> Iterator[Record]:
    """Splits text into unparsed values: a list's items (`level` 1) or concatenated values (0)."""
    buffer, line, depth, scanned = "", 1, 0, 0
    while chunk := text.read(_CHUNK):
        buffer, start = buffer + chunk, 0
        resume, scanned = scanned, len(buffer)
        for token in _TOKEN.finditer(buffer, resume):
            if token.end() == len(buffer) and buffer[token.start()] == '"':
                scanned = token.start()  # The string may continue in the next chunk.
                break
            before, depth = depth, depth + _depth_change(token)
            if min(before, depth) > level or (depth > before >= level) or token[0][0] == '"':
                continue
            piece = buffer[start : token.end() if before > level else token.start()]
            if value := piece.lstrip():
                yield Record(line + piece.count("\n") - value.count("\n"), value)
            line, start = line + piece.count("\n"), token.end()
        buffer, scanned = buffer[start:], scanned - start
        if len(buffer) > MAX_CHARACTERS:
            raise DataError(f"{path}, line {line}: {_TOO_LARGE}. In JSONL it would be skipped.")
    if depth or buffer.strip():
        raise DataError(f"{path} is cut off or is not JSON, at or after line {line}.")


def _table_rows(text: TextIO, path: Path, head: str, callback: Callback) -> Iterator[Record]:
    csv.field_size_limit(MAX_CHARACTERS)
    lines = iter(lambda: text.readline(MAX_CHARACTERS + 2), "")
    for line, row in read_rows(lines, head, path, callback):
        yield Record(line, RecordError(row) if isinstance(row, str) else row)


def _parquet_rows(path: Path, callback: Callback) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    nulls: set[str] = set()
    try:
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=_CHUNK) as file:
            columns = [name for name in file.schema_arrow.names if not _INDEX.fullmatch(name)]
            batches = file.iter_batches(batch_size=64, columns=columns, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="lossy"))
            for number, row in enumerate(rows, start=1):
                try:
                    plain = {name: _from_arrow(value, name, nulls) for name, value in row.items()}
                except RecordError as error:
                    yield Record(number, error)
                else:
                    yield Record(number, json.dumps(plain, default=str, ensure_ascii=False))
    except pa.ArrowException as error:
        raise DataError(f"Cannot read {path} as Parquet: {error}") from error
    if nulls:
        callback.on_message(
            f"Parquet stores a missing key as null, so the nulls inside {', '.join(sorted(nulls))} "
            f"of {path} count as missing. To keep a null, store its object as JSON text."
        )


def _from_arrow(value: Any, column: str, nulls: set[str]) -> Any:
    """Decodes bytes, and removes the nulls with which Arrow gives all objects the same keys.

    The column's name is added to `nulls` if it had any.
    """
    if isinstance(value, dict):
        nulls.update([column] if None in value.values() else [])
        return {
            str(_from_arrow(key, column, nulls)): _from_arrow(item, column, nulls)
            for key, item in value.items()
            if item is not None
        }
    if isinstance(value, list):
        return [_from_arrow(item, column, nulls) for item in value]
    if isinstance(value, bytes) and column.lower() in IMAGE_FIELDS:
        with suppress(UnicodeError):
            return value.decode()
        return base64.b64encode(value).decode()
    if isinstance(value, Decimal):
        return f"{value:f}"
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeError:
        raise RecordError(f"{NOT_UTF8}, in the column {column}") from None
