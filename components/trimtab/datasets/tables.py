"""Reads CSV as spreadsheets save it: with any common delimiter, and with notes above the header."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from trimtab.callbacks import Callback
from trimtab.errors import DataError

_DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 60
_COLUMN_NAME = re.compile(r"[^\W\d][\w./()%#-]*( [\w./()%#-]+){0,3}")
_NUMBER = re.compile(r"-?\d+(\.\d+)?")
_DECIMAL_COMMA = re.compile(r"-?\d[\d.\s]*,(?!\d{3}$)\d+|-?0,\d+")

NOT_UTF8 = "not_utf8: it holds bytes that are no UTF-8 text"


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    header_row: int
    """The header's index among the rows, blank ones included."""
    header: list[str]
    fitting_rows: int
    """How many rows of the sample have as many cells as the header, if that has several."""


def read_rows(
    lines: Iterable[str], head: str, path: Path, callback: Callback
) -> Iterator[tuple[int, dict[str, str] | str]]:
    """Yields the line of each row below the header, with its cells by name or else its flaw.

    Args:
        lines: The lines of the file.
        head: The start of the file, in which the delimiter and the header are found.
        path: The file's path, for messages.
        callback: Is told about any rows that are skipped or short.
    """
    named = re.match(r"\s*sep=(.)\n", head)  # Excel names the delimiter this way.
    layouts = (_find_header(head, each) for each in (named[1] if named else _DELIMITERS))
    layout = max(layouts, key=lambda each: (each.fitting_rows, -each.header_row, len(each.header)))
    is_spaced = len(layout.header) > 1 and all(name.startswith(" ") for name in layout.header[1:])
    names = [name.strip().strip('"') if is_spaced else name.strip() for name in layout.header]
    if any(count > 1 for name, count in Counter(map(str.lower, names)).items() if name):
        raise DataError(f"{path}: two columns have the same name. Is the first row the header?")
    rows = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=is_spaced, strict=True)
    if number := next(filter(_NUMBER.fullmatch, names), None):
        callback.on_message(
            f"A column of {path} is named {number}. If the file has no header, add one, since "
            "its first row is read as the header."
        )
    line, skipped, short, last_column = 1, [], [], max(_filled(names), default=0)
    try:
        for index, cells in enumerate(rows):
            is_header = [cell.strip() for cell in cells] == names
            if index > layout.header_row and _filled(cells) and not is_header:
                short += [line] * (len(cells) <= last_column)
                yield line, _row(names, cells, layout.delimiter)
            elif index != layout.header_row and _has_text(cells):
                skipped.append(line)
            line = rows.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}. Are its quotes paired?") from error
    if short:
        callback.on_message(
            f"{len(short)} of the rows of {path} have fewer cells than its header, and the missing "
            f"ones count as empty: line {', '.join(map(str, short[:10]))}."
        )
    if skipped:
        callback.on_message(
            f"The header of {path} is {', '.join(filter(None, names)):.200}. Skipped the titles "
            f"above it and any repeats of it: line {', '.join(map(str, skipped[:10]))}."
        )


def _find_header(head: str, delimiter: str) -> _Layout:
    """Finds the first row that names the columns in use. If in doubt, it takes the first row."""
    sample: list[list[str]] = []
    with suppress(csv.Error):  # The sample may end inside a cell.
        sample += islice(csv.reader(io.StringIO(head), delimiter=delimiter), _SAMPLE_ROWS)
    used = [i for i, cells in enumerate(sample) if _has_text(cells)]
    first = next(iter(used), 0)
    found = next((i for i in used if _names_the_columns(sample[i], sample[i + 1 :])), first)
    header = sample[found] if used else []
    if found != first and not _is_header_below_titles(header, sample[first:found]):
        found, header = first, sample[first]
    fitting = sum(len(cells) == len(header) for cells in sample[found:])
    return _Layout(delimiter, found, header, fitting if len(_filled(header)) > 1 else 0)


def _names_the_columns(cells: list[str], below: list[list[str]]) -> bool:
    rows = list(filter(None, map(_filled, below)))
    counts = Counter(column for row in rows for column in row)
    in_use = {column for column, count in counts.items() if 2 * count > len(rows)}
    # pandas gives its index no name.
    is_index = len(_filled(cells)) > 1 or all(row[0].isdigit() for row in below if row)
    is_label = cells[0].strip().endswith(":") and len(_filled(cells)) == 2
    return not is_label and in_use - ({0} if is_index else set()) <= _filled(cells)


def _is_header_below_titles(header: list[str], above: list[list[str]]) -> bool:
    """Tells a header from the first of many rows that have too many cells for the real header."""
    is_set_apart = not _filled(above[-1]) or all(
        len(_filled(cells)) == 1 or len(cells) == len(header) or cells[0].endswith(":")
        for cells in filter(_filled, above)
    )
    return is_set_apart and all(_COLUMN_NAME.fullmatch(header[i].strip()) for i in _filled(header))


def _filled(cells: list[str]) -> set[int]:
    return {column for column, cell in enumerate(cells) if cell.strip()}


def _has_text(cells: list[str]) -> bool:
    return bool(_filled(cells)) and not cells[0].startswith("sep=")


def _row(names: list[str], cells: list[str], delimiter: str) -> dict[str, str] | str:
    if unnamed := _filled(cells) - _filled(names) - {0}:
        return (
            f"extra_cells: the header has no name for column {min(unnamed) + 1}. Name it, quote "
            f"any text that holds {delimiter!r}, or delete any title above the header"
        )
    if re.search("[\ud800-\udfff]", "".join(names + cells)):
        return NOT_UTF8
    if delimiter == ";" and (number := next(filter(_DECIMAL_COMMA.fullmatch, cells), None)):
        return f"decimal_comma: write {number} with a point, or as a list with a space"
    cells = cells + [""] * (len(names) - len(cells))
    return {name: cell for name, cell in zip(names, cells, strict=False) if name}
