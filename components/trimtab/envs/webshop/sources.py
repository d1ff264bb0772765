"""The files in a WebShop data folder, under their makers' names, gzipped or not."""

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
    products: Path
    attributes: Path
    colours: Path
    human_goals: Path | None

    @classmethod
    def find(cls, folder: Path, full: bool, human: bool) -> Self:
        def first_of(*names: str) -> Path:
            for path in (folder / (name + packing) for name in names for packing in ("", ".gz")):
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
        """From a JSON list, or from the makers' own module, which is parsed and never run."""
        if ".json" in self.colours.suffixes:
            return list(read_whole(self.colours))
        with reading(self.colours) as file:
            body = ast.parse(file.read()).body
            lists = {ast.unparse(n.targets[0]): n.value for n in body if isinstance(n, ast.Assign)}
            return list(ast.literal_eval(lists["COLOR_SET"]))


@contextmanager
def reading(path: Path) -> Iterator[BufferedIOBase]:
    """Whatever goes wrong with the contents in the block is put down to the file."""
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


def read_whole(path: Path) -> Any:
    with reading(path) as file:
        return json.load(file)
