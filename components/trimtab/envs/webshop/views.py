"""A page as the model is shown it."""

from trimtab.envs.webshop.browser import Browser
from trimtab.envs.webshop.products import Product

_TITLE_WORDS = 8


def original(browser: Browser) -> str:
    """As ARLArena shows it: every piece in quotes, then every action."""
    page = " [SEP] ".join(f"'{piece}'" for piece in browser.pieces)
    searches = ["search[<words>]"] if browser.hits is None else []
    actions = [*searches, *(f"click[{label}]" for label in browser.clickable)]
    return f"{page}\nActions: {', '.join(actions)}."


def compact(browser: Browser) -> str:
    """Short titles, no list of actions, and the options that are already chosen."""
    product = browser.product
    if browser.hits is None:
        return "Search"
    if not product:
        lines = (f"{each.asin.lower()}: {_headline(each)}" for each in browser.listed)
        return "\n".join([f"Page {browser.page}", *lines])
    if browser.detail:
        return "\n".join(browser.pieces[2:])
    options = (f"{name}: {', '.join(values)}" for name, values in sorted(product.options.items()))
    chosen = ", ".join(f"{name}: {value}" for name, value in browser.chosen.items())
    return "\n".join([_headline(product), *options, f"Chosen: {chosen or 'nothing'}"])


def _headline(product: Product) -> str:
    return f"{' '.join(product.title.split()[:_TITLE_WORDS])}, {product.price_tag}"


VIEWS = {"original": original, "compact": compact}
