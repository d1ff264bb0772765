"""Defines the WebShop environment, with ARLArena's reward."""

import re
from collections import Counter
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import Field, PositiveInt

from trimtab.envs.contract import Environment, EnvSettings, Observation, Step
from trimtab.envs.extras import require_extra
from trimtab.envs.webshop.browser import VIEWS, Browser
from trimtab.envs.webshop.goals import Goal
from trimtab.envs.webshop.nouns import APPROXIMATE, load_nouns
from trimtab.envs.webshop.sources import Sources
from trimtab.episodes import Split, Task
from trimtab.utils.hashing import digest

if TYPE_CHECKING:
    from trimtab.envs.webshop.catalogue import Catalogue

_WIN_REWARD = 10.0
_PAPER_TEST, _PAPER_VALIDATION = 500, 1500
_PRICE_CLAUSE = re.compile(r", and price lower than .*$")


class WebShopSettings(EnvSettings):
    data: Path = Path("data/webshop")
    """The folder that holds the catalogue files."""
    catalogue: Literal["small", "full"] = "small"
    """`small` has 1,000 products, as in ARLArena. `full` has all 1.18 million."""
    goals: Literal["synthetic", "human"] = "synthetic"
    """Whether to use the generated instructions or those written by people."""
    split: Literal["product", "goal", "paper_leaky"] = "product"
    """What the splits never share. With `paper_leaky`, nearly every test product is trained on."""
    goals_per_product: PositiveInt | None = None
    """The maximum number of goals per product. With no limit, 20 products account for half of
    the small catalogue's goals.
    """
    nouns: str = "en_core_web_sm"
    """The spaCy model that finds a title's nouns, a JSON file of them by ASIN, or `approximate`."""
    view: Literal["original", "compact"] = "original"
    """`compact` shortens titles, lists no actions, and shows the options that are chosen."""
    page_size: int = Field(default=10, ge=1, le=50)
    """The number of search results on a page."""

    @property
    def sources(self) -> Sources:
        return Sources.find(self.data.expanduser(), self.catalogue == "full", self.goals == "human")

    def files(self) -> list[Path]:
        nouns = Path(self.nouns).expanduser()
        return [*self.sources.paths, *([nouns] if nouns.exists() else [])]


class WebShop(Environment):
    Settings = WebShopSettings
    settings: WebShopSettings
    in_process = True
    instructions = (
        "Buy what is asked for in a web shop. The actions are search[words] and click[label], "
        "for a product, an option, next >, < prev, back to search or buy now."
    )

    def __init__(self, settings: WebShopSettings) -> None:
        super().__init__(settings)
        self.split_by = "asin" if settings.split == "product" else "instruction"
        # The version is stored with every score, so it lists each departure from the original.
        departures = {
            "approximate-nouns": settings.nouns == APPROXIMATE,
            "leaky-split": settings.split == "paper_leaky",
            "simplified-pages": (settings.view, settings.page_size) != ("original", 10),
        }
        self.version = "+".join([self.version, *filter(departures.get, departures)])

    @cached_property
    def catalogue(self) -> "Catalogue":
        require_extra("webshop", "bm25s", "nltk", "rapidfuzz", "ijson")
        from trimtab.envs.webshop.catalogue import open_catalogue

        return open_catalogue(self.settings.sources)

    def prepare(self) -> None:
        self.catalogue.search("")
        load_nouns(self.settings.nouns)

    def tasks(self) -> list[Task]:
        tasks, taken, limit = [], Counter[str](), self.settings.goals_per_product
        for index, goal in enumerate(self.catalogue.goals()):
            taken[goal["asin"]] += 1
            if limit is None or taken[goal["asin"]] <= limit:
                split = _paper_split(index) if self.settings.split == "paper_leaky" else None
                tasks.append(Task(digest([goal["asin"], goal["instruction"]]), goal, split))
        return tasks

    def reset(self, task: Task, seed: int) -> Observation:
        self._goal = dict(task.data)
        self.browser = Browser(self.catalogue, self.settings.page_size)
        return self._observe()

    def step(self, action: str) -> Step:
        self.browser.act(action)
        if not self.browser.has_bought:
            return Step(self._observe(), score=0.0)
        score = self._score()
        receipt = Observation(f"Thank you. Your score is {score:.2f}.")
        return Step(receipt, _WIN_REWARD * (score == 1), True, score == 1, score)

    def identify_state(self) -> str:
        """Hashes the page and the chosen options, which the original view does not show."""
        browser = self.browser
        if not browser.product:
            return digest([browser.hits, browser.page])
        # It does not matter which search found the product, since any page allows a new search.
        return digest([browser.product.asin, browser.detail, browser.chosen])

    def expert_action(self) -> str | None:
        return _expert_action(self.browser, self._goal)

    def _score(self) -> float:
        from trimtab.envs.webshop.scoring import PurchaseScorer

        assert self.browser.product
        scorer = PurchaseScorer(self.catalogue.colours, load_nouns(self.settings.nouns))
        wanted = self.catalogue.product(self._goal["asin"])
        return scorer.score(self._goal, wanted, self.browser.product, self.browser.chosen.values())

    def _observe(self) -> Observation:
        page = VIEWS[self.settings.view](self.browser)
        return Observation(page, goal=self._goal["instruction"])


def _expert_action(browser: Browser, goal: Goal) -> str | None:
    """Searches for the instruction, then selects and buys the goal's product.

    It returns None if the product is not on the first page. Paging on would demonstrate a choice
    that nothing in the observation explains.
    """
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


def _paper_split(index: int) -> Split:
    return "test" if index < _PAPER_TEST else "validation" if index < _PAPER_VALIDATION else "train"
