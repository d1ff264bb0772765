"""A shopper who knows the product, but must find it by searching for what was asked."""

import re

from trimtab.envs.webshop.browser import Browser
from trimtab.envs.webshop.goals import Goal

_PRICE_CLAUSE = re.compile(r", and price lower than .*$")


def advise(browser: Browser, goal: Goal) -> str | None:
    """Resigns if the product is not on the first page: to page on would teach a hidden reason."""
    if browser.hits is None:
        return f"search[{_PRICE_CLAUSE.sub('', goal['instruction']).removeprefix('Find me ')}]"
    if not browser.product:
        label = goal["asin"].lower()
        return f"click[{label}]" if label in browser.clickable else None
    options = goal["options"]
    for value in options.values() if isinstance(options, dict) else options:
        if "[" not in value and value in browser.clickable and value not in browser.chosen.values():
            return f"click[{value}]"
    return "click[buy now]"
