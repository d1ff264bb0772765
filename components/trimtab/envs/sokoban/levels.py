"""Reads XSB level collections. Boxoban's files are XSB with a numbered comment over each level."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from trimtab.envs.sokoban.board import Board
from trimtab.errors import DataError
from trimtab.utils.files import read_text

_XSB = "# .$*@+-_"
_TO_BOARD = str.maketrans(_XSB, "#_OX√PS__")
_SUFFIXES = (".xsb", ".sok", ".txt")


def read_levels(path: Path) -> list[Board]:
    """Reads the levels of a file, or of every level file under a folder in order of their names."""
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.suffix.lower() in _SUFFIXES)
    boards = [board for file in files for board in _read_file(file)]
    if not boards:
        raise DataError(f"{path} holds no Sokoban level in XSB notation.")
    return boards


def _read_file(path: Path) -> Iterator[Board]:
    # No-break spaces come with levels that were copied from a web page.
    text = read_text(path).replace("\xa0", " ")
    lines = enumerate((line.partition(";")[0].rstrip() for line in text.split("\n")), start=1)
    for is_level, block in groupby(lines, key=lambda line: _is_row(line[1])):
        if is_level:
            numbers, rows = zip(*block, strict=True)
            yield _parse(rows, f"{path}, level at line {numbers[0]}")


def _is_row(line: str) -> bool:
    """Tells a level's rows, which run from wall to wall, from titles and notes."""
    walled = line.strip(" \t-_")
    if not walled.startswith(("#", "*")):
        return False
    return walled.endswith("#") or ("#" in walled and set(walled) <= set(_XSB))


def _parse(rows: tuple[str, ...], where: str) -> Board:
    text = "".join(rows)
    if unknown := sorted(set(text) - set(_XSB)):
        raise DataError(f"{where}: {unknown[0]!r} is not an XSB symbol (one of '{_XSB}').")
    players, boxes, targets = (sum(map(text.count, kind)) for kind in ("@+", "$*", ".*+"))
    if players != 1:
        raise DataError(f"{where}: a level needs one player (@ or +), and this has {players}.")
    if boxes != targets or "$" not in text:
        raise DataError(
            f"{where}: a level needs as many boxes as targets, and a box to move. "
            f"This has {boxes} boxes and {targets} targets."
        )
    width = max(map(len, rows))
    return Board.parse("\n".join(_pad_with_walls(row, width).translate(_TO_BOARD) for row in rows))


def _pad_with_walls(row: str, width: int) -> str:
    """Fills the margins of a ragged row, which lie outside the level, with wall."""
    return row.lstrip(" -_").rjust(len(row), "#").rstrip("-_").ljust(width, "#")
