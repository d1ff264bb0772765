"""Defines the Sokoban environment, with gym-sokoban's rewards."""

import random
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Literal

from pydantic import Field, field_validator

from trimtab.envs.contract import Environment, EnvSettings, Observation, Step
from trimtab.envs.grid import MOVES, read_direction
from trimtab.envs.sokoban.board import SYMBOLS, Board
from trimtab.envs.sokoban.generator import generate
from trimtab.envs.sokoban.levels import read_levels
from trimtab.envs.sprites import Sprites, draw
from trimtab.episodes import Task
from trimtab.utils.hashing import derive_seed

_MOVE_REWARD = -0.1
_WIN_REWARD = 10.0
_SPRITES: Sprites = (
    ("#", ("wall",)),
    ("_", ("floor",)),
    ("O", ("floor", "target")),
    ("X", ("floor", "box")),
    ("√", ("floor", "target", "box")),
    ("P", ("floor", "player")),
    ("S", ("floor", "target", "player")),
)


class SokobanSettings(EnvSettings):
    size: int = Field(default=6, ge=5, le=32)
    """The number of cells along each side of a generated room, including the walls."""
    boxes: int = Field(default=1, ge=1)
    """The number of boxes in a generated room."""
    search_depth: int = Field(default=30, ge=2)
    """The maximum number of moves that the generator searches backwards from the solved room."""
    levels: Path | None = None
    """An XSB or Boxoban file, or a folder of them, to use instead of generated rooms."""
    symbols: str = SYMBOLS
    """The symbols for wall, floor, target, box, box on a target, player and player on a target."""
    view: Literal["grid", "image"] = "grid"
    """`grid` shows the room in `symbols`, and `image` draws it."""
    cell_pixels: int = Field(default=16, ge=1, le=128)
    """The width and height of a cell in the picture, with `view: image`."""

    @field_validator("symbols")
    @classmethod
    def _check_symbols(cls, symbols: str) -> str:
        if not len(symbols) == len(set(symbols)) == len(SYMBOLS):
            raise ValueError(f"needs seven different characters, like '{SYMBOLS}'")
        return symbols

    def files(self) -> list[Path]:
        return [self.levels] if self.levels else []


class Sokoban(Environment):
    Settings = SokobanSettings
    settings: SokobanSettings
    actions = tuple(MOVES)
    split_by = "room"
    in_process = True

    def __init__(self, settings: SokobanSettings) -> None:
        super().__init__(settings)
        self.shows_images = settings.view == "image"

    @property
    def instructions(self) -> str:
        rules = (
            "Push every box onto a target. You can push a box if the cell behind it is free, "
            "and you can never pull one. "
        )
        if self.settings.view == "image":
            return rules + (
                "In the picture you are green, a box is yellow, a target has a red edge, walls "
                "are grey and the floor is black."
            )
        return rules + (
            "{} is a wall, {} floor, {} a target, {} a box, "
            "{} a box on a target, {} you, and {} you on a target."
        ).format(*self.settings.symbols)

    def tasks(self) -> Iterator[Task]:
        boards = read_levels(self.settings.levels) if self.settings.levels else self._generate()
        return (Task.of(board=board.render(), room=board.render_room()) for board in boards)

    def _generate(self) -> Iterator[Board]:
        for index in count():
            rng = random.Random(derive_seed("sokoban", index))
            yield generate(rng, self.settings.size, self.settings.boxes, self.settings.search_depth)

    def reset(self, task: Task, seed: int) -> Observation:
        self._board = Board.parse(task.data["board"])
        return self._observe()

    def step(self, action: str) -> Step:
        placed_before = self._board.boxes_on_targets
        if direction := read_direction(action):
            self._board = self._board.move(direction)
        won = self._board.solved
        reward = _MOVE_REWARD + (self._board.boxes_on_targets - placed_before) + _WIN_REWARD * won
        return Step(self._observe(), reward, done=won, success=won)

    def expert_action(self) -> str | None:
        solution = self._board.solve()
        return solution[0] if solution else None

    def _observe(self) -> Observation:
        if self.settings.view == "image":
            picture = draw(self._board.render(), _SPRITES, self.settings.cell_pixels)
            return Observation("", images=[picture])
        symbols = str.maketrans(SYMBOLS, self.settings.symbols)
        return Observation(self._board.render().translate(symbols))
