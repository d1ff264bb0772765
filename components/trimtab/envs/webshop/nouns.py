"""Extracts the nouns of product titles, which the score uses to compare product types."""

import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

from trimtab.envs.webshop.products import Product
from trimtab.envs.webshop.sources import read_json_file
from trimtab.errors import SettingsError

Nouns = Callable[[Product], list[str]]
APPROXIMATE = "approximate"


@cache
def load_nouns(source: str) -> Nouns:
    """Returns a noun extractor for `source`: a spaCy model, a JSON file or `approximate`."""
    if source == APPROXIMATE:
        return lambda product: re.findall(r"[^\W\d_]{3,}", product.title.lower())
    if ".json" in Path(source).suffixes:
        by_asin = read_json_file(Path(source).expanduser())
        return lambda product: list(by_asin[product.asin])
    try:
        import spacy

        tag = spacy.load(source, disable=["parser", "ner", "lemmatizer"])
    except (ImportError, OSError) as error:
        raise SettingsError(
            f"WebShop's score needs spaCy's model '{source}': `pip install spacy`, then "
            f"`python -m spacy download en_core_web_sm`. Or set env.nouns to {APPROXIMATE}."
        ) from error
    return lambda product: [
        token.text.lower() for token in tag(product.title) if token.pos_ in ("NOUN", "PROPN")
    ]
