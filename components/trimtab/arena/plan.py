"""An arena file: who competes, on which seeds and at what budget."""

from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from trimtab.errors import SettingsError
from trimtab.files import read_text
from trimtab.recipes import arena_names, arena_text
from trimtab.section import Section
from trimtab.settings import parse_yaml

Changes = dict[str, Any]
"""Values by dotted key, as in `rl.learning_rate`."""
Choices = dict[str, Annotated[list[Any], Field(min_length=1)]]

# With a budget of steps, the number of iterations is only a backstop.
_MANY_ITERATIONS = 1_000_000


class Budget(Section):
    env_steps: PositiveInt | None = None
    iterations: PositiveInt | None = None

    @model_validator(mode="after")
    def _has_one_unit(self) -> Self:
        if (self.env_steps is None) == (self.iterations is None):
            raise ValueError("give either 'env_steps' or 'iterations'")
        return self

    @property
    def changes(self) -> Changes:
        iterations = self.iterations or min(self.env_steps or 1, _MANY_ITERATIONS)
        return {"rl.iterations": iterations, "rl.env_steps": self.env_steps}

    def __str__(self) -> str:
        if self.env_steps:
            return f"{self.env_steps:,} environment steps"
        return f"{self.iterations:,} iterations"


class Tuning(Section):
    seed: NonNegativeInt
    choose: Choices = Field(min_length=1)
    budget: Budget | None = None


class Plan(Section):
    methods: list[str] = Field(default=[])
    variants: dict[str, Changes | None] = Field(default={})
    vary: Choices = Field(default={})
    set: Changes = Field(default={})
    seeds: list[NonNegativeInt] = Field(default=[0, 1, 2], min_length=1)
    budget: Budget | None = None
    tune: Tuning | None = None
    fresh_tasks: PositiveInt = 512
    published: dict[str, float] = Field(default={})

    @model_validator(mode="after")
    def _is_a_fair_contest(self) -> Self:
        if not (self.methods or self.variants or self.vary):
            raise ValueError("nobody competes. Give 'methods', 'variants' or 'vary'")
        lists: Choices = {"methods": self.methods, "seeds": self.seeds, **self.vary}
        for name, listed in lists.items():
            if len({*map(repr, listed)}) < len(listed):
                raise ValueError(f"'{name}' lists a value twice")
        if self.tune and self.tune.seed in self.seeds:
            raise ValueError("'tune.seed' is among 'seeds', whose results it would flatter")
        chosen = self.tune.choose if self.tune else {}
        variants = {key for changes in self.variants.values() for key in dotted(changes or {})}
        axes = [*(["rl.algorithm"] if self.methods else []), *variants, *self.vary, *chosen]
        if twice := [key for key in axes if axes.count(key) > 1]:
            raise ValueError(f"'{twice[0]}' is varied in two places")
        return self

    @property
    def contestants(self) -> dict[str, Changes]:
        """Every method with every variant and every value of `vary`, by name."""
        methods = {name: {"rl.algorithm": name} for name in self.methods}
        variants = {name: changes or {} for name, changes in self.variants.items()}
        return _cross([methods, variants, *_axes(self.vary)])

    @property
    def candidates(self) -> dict[str, Changes]:
        """What tuning chooses from, for each contestant."""
        return _cross(_axes(self.tune.choose)) if self.tune else {}


def dotted(changes: Changes) -> Changes:
    """Nested keys mean the same as dotted ones."""
    flat: Changes = {}
    for key, value in changes.items():
        if value and isinstance(value, dict):
            flat |= dotted({f"{key}.{name}": each for name, each in value.items()})
        else:
            flat[key] = value
    return flat


def _axes(choices: Choices) -> list[dict[str, Changes]]:
    return [{f"{key}={each}": {key: each} for each in values} for key, values in choices.items()]


def _cross(axes: list[dict[str, Changes]]) -> dict[str, Changes]:
    return {
        ", ".join(name for name, _ in picked): {k: v for _, own in picked for k, v in own.items()}
        for picked in product(*(axis.items() for axis in axes if axis))
    }


def read_plan(source: str) -> dict[str, Any]:
    """A file's keys, or those of a shipped arena, not yet checked."""
    if Path(source).is_file():
        text = read_text(Path(source))
    elif source in arena_names():
        text = arena_text(source)
    else:
        raise SettingsError(
            f"There is no file '{source}'. The shipped arenas are {', '.join(arena_names())}."
        )
    if not isinstance(given := parse_yaml(text, source), dict):
        raise SettingsError(f"{source} should hold keys and values, such as `methods: [sampo]`.")
    return {key: value for key, value in given.items() if value is not None}  # A bare heading.
