"""Finds and reads the files of a WebShop data folder, which may be gzipped."""

import ast
import gzip
import json
import zlib
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedIOBase
from pathlib import Path
from typing import Any, Self

from trimtab.errors import DataError


@dataclass(frozen=True)
class Sources:
    """Holds the paths of the source files, which have their upstream names."""

    products: Path
    attributes: Path
    colours: Path
    human_goals: Path | None

    @classmethod
    def find(cls, folder: Path, full: bool, human: bool) -> Self:
        def first_of(*names: str) -> Path:
            for path in (folder / (name + suffix) for name in names for suffix in ("", ".gz")):
                if path.is_file():
                    return path
            raise DataError(
                f"{folder} has no {' or '.join(names)}. Run `trimtab data fetch "
                f"webshop{'-full' if full else ''}` and point env.data at it, or at your copy."
            )

        size = "" if full else "_1000"
        return cls(
            products=first_of(f"items_shuffle{size}.json"),
            attributes=first_of(f"items_ins_v2{size}.json"),
            colours=first_of("colour_words.json", "normalize.py"),
            human_goals=first_of("items_human_ins.json") if human else None,
        )

    @property
    def paths(self) -> list[Path]:
        return list(filter(None, [self.products, self.attributes, self.colours, self.human_goals]))

    def read_colours(self) -> list[str]:
        """Reads the colour words from a JSON list, or parses them out of WebShop's normalize.py."""
        if ".json" in self.colours.suffixes:
            return list(read_json_file(self.colours))
        with open_source(self.colours) as file:
            body = ast.parse(file.read()).body
            lists = {ast.unparse(n.targets[0]): n.value for n in body if isinstance(n, ast.Assign)}
            return list(ast.literal_eval(lists["COLOR_SET"]))


@contextmanager
def open_source(path: Path) -> Iterator[BufferedIOBase]:
    """Opens a source file, and turns parsing errors in the block into a DataError that names it."""
    from ijson import JSONError

    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            if file.read(len(BOM_UTF8)) != BOM_UTF8:
                file.seek(0)
            yield file
    except KeyError as error:
        raise DataError(f"{path} is not as WebShop publishes it: {error} is missing.") from error
    except (
        *(OSError, EOFError, zlib.error),
        *(JSONError, ValueError, SyntaxError, TypeError, AttributeError),
    ) as error:
        raise DataError(f"Cannot read {path}: {str(error).splitlines()[0]}") from error


def read_json_file(path: Path) -> Any:
    with open_source(path) as file:
        return json.load(file)
