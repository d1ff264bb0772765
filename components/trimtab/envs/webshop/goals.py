"""Builds the shopping goals. Random draws are in WebShop's order, so its seed gives its goals."""

import random
from collections.abc import Iterator
from itertools import product as combinations
from typing import Any

from trimtab.envs.webshop.products import Product

Goal = dict[str, Any]
"""Has the keys `asin`, `instruction`, `attributes`, `price_cap` and `options`. The options are a
mapping in a synthetic goal, and a list in a human one.
"""

_NO_CAP = 1_000_000.0


def synthetic_goals(product: Product, entry: dict[str, Any], rng: random.Random) -> Iterator[Goal]:
    """Yields one goal for each combination of the product's options."""
    if entry.get("instruction") is None:
        return
    cap, clause = _sample_price_cap(product.price, rng)
    names = sorted(product.options)
    for values in combinations(*(product.options[name] for name in names)):
        options = dict(zip(names, values, strict=True))
        wanted = ", and ".join(f"{name}: {value}" for name, value in options.items())
        text = entry["instruction"] + (f" with {wanted}" if wanted else "") + clause
        yield _goal(product, text, entry, cap, options)


def human_goals(product: Product, entries: list[Any], rng: random.Random) -> Iterator[Goal]:
    """Yields one goal for each human-written instruction that has attributes."""
    for entry in entries:
        if entry["instruction_attributes"]:
            cap, clause = _sample_price_cap(product.price, rng)
            text = entry["instruction"].strip(".") + clause
            yield _goal(product, text, entry, cap, entry["instruction_options"])


def _goal(product: Product, text: str, entry: dict[str, Any], cap: float, options: Any) -> Goal:
    return {
        "asin": product.asin,
        "instruction": text,
        "attributes": entry["instruction_attributes"],
        "price_cap": cap,
        "options": options,
    }


def _sample_price_cap(price: float, rng: random.Random) -> tuple[float, str]:
    above = [float(cap) for cap in range(10, 1000, 10) if cap > price][:4]
    if len(above) < 2:
        return _NO_CAP, ""
    cap = max(rng.sample(above, 2))
    return cap, f", and price lower than {cap:.2f} dollars"
