"""Scores a purchase against its goal, as the original WebShop does."""

from collections.abc import Iterable
from dataclasses import dataclass

from rapidfuzz.fuzz import token_set_ratio
from rapidfuzz.utils import default_process

from trimtab.envs.webshop.goals import Goal
from trimtab.envs.webshop.nouns import Nouns
from trimtab.envs.webshop.products import Product

_LATIN_1 = dict.fromkeys(range(128, 256))
_SEPARATOR = "\u203a"


@dataclass(frozen=True)
class PurchaseScorer:
    colours: list[str]
    nouns: Nouns

    def score(self, goal: Goal, wanted: Product, bought: Product, chosen: Iterable[str]) -> float:
        """Returns the share of the goal's conditions that are met, times the product type's match.

        Args:
            goal: The attributes, options and price cap that were asked for.
            wanted: The product that the goal was made from.
            bought: The product that was bought.
            chosen: The values of the options that were selected.
        """
        texts = [bought.title, " ".join(bought.bullets), bought.description]
        values = [self._normalise_colour(value) for value in chosen]
        options = goal["options"]
        met = [
            *(
                _fuzzy_match(attribute, bought.attributes)
                or any(attribute in t.lower() for t in texts)
                for attribute in goal["attributes"]
            ),
            *(
                _fuzzy_match(self._normalise_colour(option), values)
                for option in (options.items() if isinstance(options, dict) else options)
            ),
            bought.price <= goal["price_cap"],
        ]
        return sum(met) / len(met) * self._type_score(wanted, bought)

    def _normalise_colour(self, option: str | tuple[str, str]) -> str:
        """Returns the first colour in `option`, or else `option` as a string.

        As in WebShop, a (name, value) pair is searched by member and then compared as printed, so
        some goals cannot score 1. This is kept so that scores are comparable with published ones.
        """
        return next((colour for colour in self.colours if colour in option), str(option))

    def _type_score(self, wanted: Product, bought: Product) -> float:
        nouns = self.nouns(wanted)
        shared = len(set(nouns) & set(self.nouns(bought))) / len(nouns) if nouns else 0.2
        if shared < 0.1:
            return 0.1 if shared else 0.0
        paths = (
            {part.strip() for part in each.category.split(_SEPARATOR)} for each in (wanted, bought)
        )
        is_same_category = wanted.query == bought.query or len(set.intersection(*paths)) >= 2
        return 1.0 if is_same_category or shared > 0.2 else 0.5


def _fuzzy_match(text: str, others: Iterable[str]) -> bool:
    def normalise(each: str) -> str:
        return default_process(each.translate(_LATIN_1))

    return any(round(token_set_ratio(normalise(text), normalise(other))) > 85 for other in others)
