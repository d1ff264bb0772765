"""Generates solvable rooms by searching backwards from the solution, as gym-sokoban does."""

import random

from trimtab.envs.grid import MOVES, Cell, neighbour
from trimtab.envs.sokoban.board import Board
from trimtab.errors import SettingsError

# The floor shapes that the random walk carves at each cell: two bars, two corners and a square.
_SHAPES = (
    ((0, -1), (0, 0), (0, 1)),
    ((-1, 0), (0, 0), (1, 0)),
    ((0, -1), (0, 0), (1, 0)),
    ((0, 0), (0, 1), (1, 0)),
    ((0, -1), (0, 0), (1, -1), (1, 0)),
)
_TURN_CHANCE = 0.35
_MAX_STATES = 20_000
_MAX_ATTEMPTS = 1_000


def generate(rng: random.Random, size: int, boxes: int, depth: int) -> Board:
    """Returns a `size` by `size` room with `boxes` boxes, searching back up to `depth` moves."""
    for _ in range(_MAX_ATTEMPTS):
        floor = _carve(rng, size)
        if len(floor) <= 2 * boxes:
            continue
        player, *targets = rng.sample(sorted(floor), boxes + 1)
        solved = Board(size, size, floor, frozenset(targets), frozenset(targets), player)
        if board := _pull_boxes_away(rng, solved, depth):
            return _move_player_randomly(rng, board)
    raise SettingsError(
        f"Found no {size}x{size} Sokoban room for {boxes} boxes in {_MAX_ATTEMPTS} attempts. "
        "Raise env.size or env.search_depth, or lower env.boxes."
    )


def _carve(rng: random.Random, size: int) -> frozenset[Cell]:
    inside = range(1, size - 1)
    cell, direction = (rng.choice(inside), rng.choice(inside)), rng.choice([*MOVES])
    carved: set[Cell] = set()
    for _ in range(int(1.7 * 2 * size)):
        if rng.random() < _TURN_CHANCE:
            direction = rng.choice([*MOVES])
        ahead = neighbour(cell, direction)
        if ahead[0] in inside and ahead[1] in inside:
            cell = ahead
        carved.update((cell[0] + down, cell[1] + right) for down, right in rng.choice(_SHAPES))
    return frozenset(cell for cell in carved if cell[0] in inside and cell[1] in inside)


def _pull_boxes_away(rng: random.Random, solved: Board, depth: int) -> Board | None:
    """Searches depth first for the state that maximises box switches times box displacement."""
    targets = tuple(sorted(solved.targets))
    directions = rng.sample([*MOVES], 4)
    best, best_score = None, 0
    seen: set[tuple[Cell, frozenset[Cell]]] = set()
    stack = [(solved.player, targets, -1, 0, depth)]
    while stack and len(seen) < _MAX_STATES:
        player, boxes, last_pulled, changes, moves_left = stack.pop()
        if (player, occupied := frozenset(boxes)) in seen:
            continue
        seen.add((player, occupied))
        score = changes * sum(
            abs(box[0] - target[0]) + abs(box[1] - target[1])
            for box, target in zip(boxes, targets, strict=True)
        )
        if score > best_score and solved.targets.isdisjoint((player, *boxes)):
            best, best_score = solved._replace(player=player, boxes=occupied), score
        for direction in directions if moves_left else ():
            ahead, behind = neighbour(player, direction), neighbour(player, direction, -1)
            if ahead not in solved.floor or ahead in occupied:
                continue
            stack.append((ahead, boxes, last_pulled, changes, moves_left - 1))
            if behind in occupied:
                pulled = boxes.index(behind)
                after = (*boxes[:pulled], player, *boxes[pulled + 1 :])
                changed = changes + (pulled != last_pulled)
                stack.append((ahead, after, pulled, changed, moves_left - 1))
    return best


def _move_player_randomly(rng: random.Random, board: Board) -> Board:
    """Moves the player up to three steps, since the search always leaves it beside a box."""
    visited = {board.player}
    for _ in range(rng.randint(0, 3)):
        around = (neighbour(board.player, direction) for direction in MOVES)
        free = [cell for cell in around if board.is_free(cell) and cell not in visited]
        if free:
            board = board._replace(player=rng.choice(free))
            visited.add(board.player)
    return board
