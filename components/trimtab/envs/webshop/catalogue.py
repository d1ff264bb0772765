"""Builds the products, goals and search index from the source files, and caches them on disk."""

import json
import mmap
import random
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path

import ijson

from trimtab.envs.webshop.goals import Goal, human_goals, synthetic_goals
from trimtab.envs.webshop.products import Product, is_valid_asin
from trimtab.envs.webshop.search import Index, build_index
from trimtab.envs.webshop.sources import Sources, open_source, read_json_file
from trimtab.errors import DataError
from trimtab.utils.files import atomic_write, cache_folder
from trimtab.utils.hashing import digest, digest_path
from trimtab.utils.locks import hold_lock

_SEED = 233  # The seed that WebShop uses.
_BUILD_SECONDS = 7200


class Catalogue:
    """Reads a built catalogue from disk through memory maps."""

    def __init__(self, folder: Path, colours: list[str]) -> None:
        self.colours = colours
        self._folder = folder
        self._offsets: dict[str, list[int]] = read_json_file(folder / "places.json")
        with (folder / "products.jsonl").open("rb") as file:
            self._products = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self.search = Index(folder / "index", [*self._offsets]).search

    def product(self, asin: str) -> Product:
        return Product(**json.loads(self._products[slice(*self._offsets[asin])]))

    def goals(self) -> list[Goal]:
        """Returns all goals, in WebShop's shuffled order."""
        goals: list[Goal] = read_json_file(self._folder / "goals.json")
        random.Random(_SEED).shuffle(goals)
        return goals


@cache
def open_catalogue(sources: Sources) -> Catalogue:
    """Opens the cached catalogue, building it first if the sources or this package changed."""
    stamps = [(str(p.resolve()), p.stat().st_size, p.stat().st_mtime_ns) for p in sources.paths]
    code = [digest_path(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    folder = cache_folder("webshop") / digest([stamps, code])
    with hold_lock(folder.with_suffix(".lock"), str(folder), timeout=_BUILD_SECONDS):
        if not folder.exists():
            with atomic_write(folder) as draft:
                draft.mkdir()
                _build(sources, draft)
    return Catalogue(folder, sources.read_colours())


def _build(sources: Sources, folder: Path) -> None:
    rng, entries = random.Random(_SEED), read_json_file(sources.attributes)
    offsets: dict[str, tuple[int, int]] = {}
    with open_source(sources.products) as source, (folder / "products.jsonl").open("wb") as stored:
        for record in ijson.items(source, "item", use_float=True):
            if is_valid_asin(record["asin"]) and record["asin"] not in offsets:
                product = Product.read(record, entries.get(record["asin"], {}))
                price = rng.uniform(*product.prices) if product.prices[1:] else product.prices[0]
                line = json.dumps(vars(replace(product, price=price))).encode() + b"\n"
                offsets[product.asin] = stored.tell(), stored.tell() + len(line)
                stored.write(line)
    if not offsets:
        raise DataError(f"{sources.products} holds no list of products.")
    (folder / "places.json").write_text(json.dumps(offsets))

    def products() -> Iterator[Product]:
        with (folder / "products.jsonl").open("rb") as lines:
            yield from (Product(**json.loads(line)) for line in lines)

    # Goals are built after all prices, because their price caps use the same generator.
    goal_entries = read_json_file(sources.human_goals) if sources.human_goals else entries
    make_goals = human_goals if sources.human_goals else synthetic_goals
    with open_source(sources.human_goals or sources.attributes):
        goals = [
            g
            for p in products()
            if p.asin in goal_entries
            for g in make_goals(p, goal_entries[p.asin], rng)
        ]
    (folder / "goals.json").write_text(json.dumps(goals))
    build_index((product.searchable_text for product in products()), folder / "index")
