"""Implements FrozenLake with Gymnasium's rules, on RAGEN's maps with a random start and goal."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, product
from typing import Literal

from pydantic import Field

from trimtab.envs.contract import Environment, EnvSettings, Observation, Step
from trimtab.envs.grid import MOVES, Cell, cells_with, neighbour, read_direction, shortest_path
from trimtab.envs.sprites import Sprites, draw
from trimtab.episodes import Task
from trimtab.utils.hashing import derive_seed

_DIRECTIONS = tuple(MOVES)
_UNDER_PLAYER = {"_": "P", "O": "X", "G": "√"}
_SPRITES: Sprites = (
    ("_", ("ice",)),
    ("O", ("ice", "hole")),
    ("G", ("ice", "flag")),
    ("P", ("ice", "player")),
    ("X", ("ice", "hole", "player")),
    ("√", ("ice", "flag", "player")),
)


class FrozenLakeSettings(EnvSettings):
    size: int = Field(default=4, ge=2, le=32)
    """The number of cells along each side of the map."""
    ice_share: float = Field(default=0.8, ge=0.1, le=1)
    """The probability that a cell is ice and not a hole."""
    slippery: bool = False
    """Whether a move can slip to either side, each with probability 1/3."""
    view: Literal["grid", "words", "image"] = "grid"
    """`grid` shows the whole map, and `image` draws it. `words` names the adjacent holes and the
    goal's direction.
    """
    cell_pixels: int = Field(default=16, ge=1, le=128)
    """The width and height of a cell in the picture, with `view: image`."""


@dataclass(frozen=True)
class Lake:
    """Holds a map, in which `_` is ice, `O` is a hole and `G` is the goal."""

    rows: tuple[str, ...]

    def at(self, cell: Cell) -> str | None:
        inside = 0 <= cell[0] < len(self.rows) and 0 <= cell[1] < len(self.rows[0])
        return self.rows[cell[0]][cell[1]] if inside else None

    def move(self, cell: Cell, direction: str) -> Cell:
        after = neighbour(cell, direction)
        return after if self.at(cell) == "_" and self.at(after) else cell

    def route(self, start: Cell) -> list[str] | None:
        return shortest_path(start, self.move, lambda cell: self.at(cell) == "G")

    def render(self, player: Cell) -> str:
        grid = [list(row) for row in self.rows]
        grid[player[0]][player[1]] = _UNDER_PLAYER[grid[player[0]][player[1]]]
        return "\n".join(map("".join, grid))

    def describe(self, player: Cell) -> str:
        if self.at(player) != "_":
            return "You reached the goal." if self.at(player) == "G" else "You fell into a hole."
        (goal,) = cells_with(self.rows, "G")
        towards = [
            direction
            for direction in ("up", "down", "left", "right")
            if _distance(neighbour(player, direction), goal) < _distance(player, goal)
        ]
        holes = [direction for direction in MOVES if self.at(neighbour(player, direction)) == "O"]
        # Holes come first, so that a small model knows which directions are unsafe when it reads
        # the goal's. With holes last, SmolLM2-135M learns to head for the goal and ignore them.
        return f"Holes: {', '.join(holes) or 'none'}. The goal is {' and '.join(towards)}."


def _distance(one: Cell, other: Cell) -> int:
    return abs(one[0] - other[0]) + abs(one[1] - other[1])


class FrozenLake(Environment):
    Settings = FrozenLakeSettings
    settings: FrozenLakeSettings
    actions = _DIRECTIONS
    split_by = "lake"
    in_process = True

    def __init__(self, settings: FrozenLakeSettings) -> None:
        super().__init__(settings)
        self.shows_images = settings.view == "image"

    @property
    def instructions(self) -> str:
        parts = ["Cross the ice to the goal. Never step into a hole."]
        if self.settings.view == "grid":
            parts.append("P is you, _ is ice, O is a hole and G is the goal.")
        if self.settings.view == "image":
            parts.append(
                "In the picture you are green, ice is pale blue, a hole is a dark blue circle "
                "and the goal is a red flag."
            )
        if self.settings.slippery:
            parts.append("The ice is slippery: you may slide to either side.")
        return " ".join(parts)

    def tasks(self) -> Iterator[Task]:
        for index in count():
            yield self._sample_task(random.Random(derive_seed("frozenlake", index)))

    def _sample_task(self, rng: random.Random) -> Task:
        indices = range(self.settings.size)
        while True:
            grid = [
                ["_" if rng.random() < self.settings.ice_share else "O" for _ in indices]
                for _ in indices
            ]
            start, goal = rng.sample(list(product(indices, indices)), 2)
            grid[start[0]][start[1]], grid[goal[0]][goal[1]] = "_", "G"
            lake = Lake(tuple(map("".join, grid)))
            if lake.route(start):
                return Task.of(lake="\n".join(lake.rows), start=list(start))

    def reset(self, task: Task, seed: int) -> Observation:
        self._lake = Lake(tuple(task.data["lake"].split("\n")))
        self._player: Cell = (task.data["start"][0], task.data["start"][1])
        self._rng = random.Random(seed)
        return self._observe()

    def step(self, action: str) -> Step:
        if direction := read_direction(action):
            if self.settings.slippery:
                slip = self._rng.choice((-1, 0, 1))
                direction = _DIRECTIONS[(_DIRECTIONS.index(direction) + slip) % 4]
            self._player = self._lake.move(self._player, direction)
        ground = self._lake.at(self._player)
        won = ground == "G"
        return Step(self._observe(), float(won), done=ground != "_", success=won)

    def expert_action(self) -> str | None:
        route = self._lake.route(self._player)
        return route[0] if route else None

    def _observe(self) -> Observation:
        grid = self._lake.render(self._player)
        if self.settings.view == "grid":
            return Observation(grid)
        if self.settings.view == "image":
            return Observation("", images=[draw(grid, _SPRITES, self.settings.cell_pixels)])
        return Observation(self._lake.describe(self._player), state_key=grid)
