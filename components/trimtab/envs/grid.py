"""Provides cells, moves and shortest paths for the grid environments."""

import re
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

Cell = tuple[int, int]
State = TypeVar("State", bound=Hashable)

MOVES: dict[str, Cell] = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}
_DIRECTION = re.compile(rf"\b({'|'.join(MOVES)})\b")


def read_direction(action: str) -> str | None:
    """Returns the first direction that the action names, in any letter case, or None."""
    found = _DIRECTION.search(action.lower())
    return found[0] if found else None


def neighbour(cell: Cell, direction: str, distance: int = 1) -> Cell:
    down, right = MOVES[direction]
    return cell[0] + down * distance, cell[1] + right * distance


def cells_with(rows: Iterable[str], symbols: str) -> frozenset[Cell]:
    """Returns the (row, column) of every cell that holds one of `symbols`."""
    return frozenset(
        (row, column)
        for row, line in enumerate(rows)
        for column, symbol in enumerate(line)
        if symbol in symbols
    )


def shortest_path(
    start: State,
    move: Callable[[State, str], State],
    is_goal: Callable[[State], bool],
    max_states: int = 200_000,
) -> list[str] | None:
    """Returns the shortest list of moves to a goal, by breadth-first search.

    It returns None if there is no goal among the nearest `max_states` states.
    """
    paths: dict[State, list[str]] = {start: []}
    frontier = deque([start])
    while frontier and len(paths) <= max_states:
        state = frontier.popleft()
        if is_goal(state):
            return paths[state]
        for direction in MOVES:
            after = move(state, direction)
            if after not in paths:
                paths[after] = [*paths[state], direction]
                frontier.append(after)
    return None
