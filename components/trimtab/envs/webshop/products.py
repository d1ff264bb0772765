"""Reads a product from WebShop's catalogue files, as the original does."""

import re
from dataclasses import dataclass
from typing import Any, Self

_NO_PRICE = 100.0
_MAX_ASIN = 10


@dataclass(frozen=True)
class Product:
    asin: str
    title: str
    description: str
    bullets: list[str]
    query: str
    category: str
    prices: list[float]
    """One price, or the two ends of a range."""
    options: dict[str, list[str]]
    attributes: list[str]
    price: float = 0.0
    """The price that is scored. For a range it is sampled once, and never shown to the model."""

    @classmethod
    def read(cls, record: dict[str, Any], attributes: dict[str, Any]) -> Self:
        bullets, offered = record["small_description"], record["customization_options"] or {}
        amounts = (record.get("pricing") or "").split("$")[1:3]
        return cls(
            asin=record["asin"],
            title=record["name"],
            description=record["full_description"],
            bullets=bullets if isinstance(bullets, list) else [bullets],
            query=record["query"].lower().strip(),
            category=record["product_category"],
            prices=[float(re.sub(r"[^\d.]", "", amount)) for amount in amounts] or [_NO_PRICE],
            options={
                name.lower(): [each["value"].strip().replace("/", " | ").lower() for each in values]
                for name, values in offered.items()
                if values is not None
            },
            attributes=attributes.get("attributes", ["DUMMY_ATTR"]),
        )

    @property
    def price_tag(self) -> str:
        return " to ".join(f"${price}" for price in self.prices)

    @property
    def searchable_text(self) -> str:
        options = (f"{name}: {', '.join(values)}" for name, values in self.options.items())
        return " ".join([self.title, self.description, *self.bullets[:1], ", and ".join(options)])


def is_valid_asin(asin: str) -> bool:
    return asin != "nan" and len(asin) <= _MAX_ASIN
