"""Simulates the shop's pages and navigation, and renders a page as text."""

import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from trimtab.envs.webshop.products import Product

if TYPE_CHECKING:
    from trimtab.envs.webshop.catalogue import Catalogue

_ACTION = re.compile(r"(.+)\[(.+)\]")
_DETAILS = ("Description", "Features", "Reviews")
_BACK, _PREVIOUS, _NEXT, _BUY = "Back to Search", "< Prev", "Next >", "Buy Now"
_TITLE_WORDS = 8


@dataclass
class Browser:
    """Holds the state of one shopping session."""

    catalogue: "Catalogue"
    page_size: int = 10
    hits: list[str] | None = None
    """The ASINs that the last search found, or None on the start page."""
    page: int = 1
    product: Product | None = None
    detail: str | None = None
    chosen: dict[str, str] = field(default_factory=dict)
    has_bought: bool = False

    @property
    def listed(self) -> list[Product]:
        start = (self.page - 1) * self.page_size
        return list(map(self.catalogue.product, (self.hits or [])[start : start + self.page_size]))

    @property
    def clickable(self) -> list[str]:
        if self.hits is None:
            labels = ["search"]
        elif not self.product:
            labels = [_BACK, *self._paging, *(product.asin for product in self.listed)]
        elif self.detail:
            labels = [_BACK, _PREVIOUS]
        else:
            labels = [_BACK, _PREVIOUS, *_DETAILS, _BUY, *self._option_names]
        return list(dict.fromkeys(label.lower() for label in labels))

    @property
    def page_texts(self) -> list[str]:
        """The page's texts, without the instruction at the top of every page."""
        product = self.product
        if self.hits is None:
            texts = ["Search"]
        elif not product:
            texts = [_BACK, f"Page {self.page} (Total results: {len(self.hits)})", *self._paging]
            texts += [text for p in self.listed for text in (p.asin, p.title, p.price_tag)]
        elif self.detail:
            shown = {"description": [product.description], "features": product.bullets}
            texts = [_BACK, _PREVIOUS, *shown.get(self.detail, ())]
        else:
            options = [text for name, values in product.options.items() for text in (name, *values)]
            texts = [_BACK, _PREVIOUS, *options, product.title, f"Price: {product.price_tag}"]
            texts += ["Rating: N.A.", *_DETAILS, _BUY]
        return [text.strip() for text in texts if text]

    def act(self, action: str) -> None:
        """Applies `search[...]` or `click[...]`. Any other action leaves the page unchanged."""
        if not (found := _ACTION.match(action.lower())):
            return
        if found[1] == "search":
            self._reset(self.catalogue.search(found[2]))
        elif found[1] == "click" and found[2] in self.clickable and self.hits is not None:
            self._click(found[2])

    @property
    def _paging(self) -> list[str]:
        return [_PREVIOUS, _NEXT] if self.page > 1 else [_NEXT]

    @property
    def _option_names(self) -> dict[str, str]:
        options = self.product.options if self.product else {}
        return {value: name for name, values in options.items() for value in values}

    def _reset(self, hits: list[str] | None) -> None:
        self.hits, self.page, self.product, self.detail, self.chosen = hits, 1, None, None, {}

    def _click(self, label: str) -> None:
        if label == _BACK.lower():
            self._reset(None)
        elif label == _PREVIOUS.lower():
            self._go_back()
        elif label == _NEXT.lower():
            self.page += 1
        elif label == _BUY.lower():
            self.has_bought = True
        elif label.title() in _DETAILS:
            self.detail = label
        elif self.product:
            self.chosen[self._option_names[label]] = label
        else:
            self.product = next(each for each in self.listed if each.asin.lower() == label)

    def _go_back(self) -> None:
        if self.detail:
            self.detail = None
        elif self.product:
            self.product, self.chosen = None, {}
        else:
            self.page -= 1


def _original_view(browser: Browser) -> str:
    """Renders the page as ARLArena does: each text in quotes, then the available actions."""
    page = " [SEP] ".join(f"'{text}'" for text in browser.page_texts)
    searches = ["search[<words>]"] if browser.hits is None else []
    actions = [*searches, *(f"click[{label}]" for label in browser.clickable)]
    return f"{page}\nActions: {', '.join(actions)}."


def _compact_view(browser: Browser) -> str:
    """Renders the page with short titles and the chosen options, and without listing actions."""
    product = browser.product
    if browser.hits is None:
        return "Search"
    if not product:
        lines = (f"{each.asin.lower()}: {_headline(each)}" for each in browser.listed)
        return "\n".join([f"Page {browser.page}", *lines])
    if browser.detail:
        return "\n".join(browser.page_texts[2:])
    options = (f"{name}: {', '.join(values)}" for name, values in sorted(product.options.items()))
    chosen = ", ".join(f"{name}: {value}" for name, value in browser.chosen.items())
    return "\n".join([_headline(product), *options, f"Chosen: {chosen or 'nothing'}"])


def _headline(product: Product) -> str:
    return f"{' '.join(product.title.split()[:_TITLE_WORDS])}, {product.price_tag}"


VIEWS = {"original": _original_view, "compact": _compact_view}
