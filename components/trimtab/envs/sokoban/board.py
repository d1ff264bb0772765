"""Implements the rules of Sokoban on an immutable board."""

from typing import NamedTuple, Self

from trimtab.envs.grid import Cell, cells_with, neighbour, shortest_path

SYMBOLS = "#_OX√PS"
"""The symbols for wall, floor, target, box, box on a target, player and player on a target."""


class Board(NamedTuple):
    height: int
    width: int
    floor: frozenset[Cell]
    """Every cell that is not a wall."""
    targets: frozenset[Cell]
    boxes: frozenset[Cell]
    player: Cell

    @classmethod
    def parse(cls, text: str) -> Self:
        rows = text.split("\n")
        (player,) = cells_with(rows, "PS")
        return cls(
            height=len(rows),
            width=max(map(len, rows)),
            floor=cells_with(rows, "_OX√PS"),
            targets=cells_with(rows, "O√S"),
            boxes=cells_with(rows, "X√"),
            player=player,
        )

    def render(self) -> str:
        grid = [["#"] * self.width for _ in range(self.height)]
        layers = (("_O", self.floor), ("X√", self.boxes), ("PS", [self.player]))
        for symbols, cells in layers:
            for cell in cells:
                grid[cell[0]][cell[1]] = symbols[cell in self.targets]
        return "\n".join(map("".join, grid))

    def render_room(self) -> str:
        """Renders only the walls and targets, which no move changes."""
        return self.render().translate(str.maketrans("X√PS", "_O_O"))

    @property
    def boxes_on_targets(self) -> int:
        return len(self.boxes & self.targets)

    @property
    def solved(self) -> bool:
        return self.boxes <= self.targets

    def is_free(self, cell: Cell) -> bool:
        return cell in self.floor and cell not in self.boxes

    def move(self, direction: str) -> "Board":
        ahead, beyond = neighbour(self.player, direction), neighbour(self.player, direction, 2)
        if self.is_free(ahead):
            return self._replace(player=ahead)
        if ahead in self.boxes and self.is_free(beyond):
            return self._replace(player=ahead, boxes=self.boxes - {ahead} | {beyond})
        return self

    def solve(self) -> list[str] | None:
        """Returns a shortest solution, or None if a bounded search finds none."""
        return shortest_path(self, Board.move, lambda board: board.solved)
