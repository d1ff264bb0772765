"""How well a purchase meets a goal, from 0 to 1."""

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
        texts = [bought.title, " ".join(bought.bullets), bought.description]
        values = [self._as_colour(value) for value in chosen]
        options = goal["options"]
        met = [
            *(
                _resembles(attribute, bought.attributes)
                or any(attribute in t.lower() for t in texts)
                for attribute in goal["attributes"]
            ),
            *(
                _resembles(self._as_colour(option), values)
                for option in (options.items() if isinstance(options, dict) else options)
            ),
            bought.price <= goal["price_cap"],
        ]
        return sum(met) / len(met) * self._kinship(wanted, bought)

    def _as_colour(self, option: str | tuple[str, str]) -> str:
        """As in WebShop, a (name, value) pair is searched by member and then compared as printed.

        So some goals cannot score 1 at all. That is kept, for scores that compare with others'.
        """
        return next((colour for colour in self.colours if colour in option), str(option))

    def _kinship(self, wanted: Product, bought: Product) -> float:
        nouns = self.nouns(wanted)
        shared = len(set(nouns) & set(self.nouns(bought))) / len(nouns) if nouns else 0.2
        if shared < 0.1:
            return 0.1 if shared else 0.0
        paths = (
            {part.strip() for part in each.category.split(_SEPARATOR)} for each in (wanted, bought)
        )
        is_near = wanted.query == bought.query or len(set.intersection(*paths)) >= 2
        return 1.0 if is_near or shared > 0.2 else 0.5


def _resembles(text: str, others: Iterable[str]) -> bool:
    def plain(each: str) -> str:
        return default_process(each.translate(_LATIN_1))

    return any(round(token_set_ratio(plain(text), plain(other))) > 85 for other in others)
