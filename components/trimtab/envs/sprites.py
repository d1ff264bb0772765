"""Draws the boards of the grid environments, with one sprite a cell."""

from functools import cache, lru_cache
from typing import TYPE_CHECKING

from trimtab.images import Image

if TYPE_CHECKING:
    import numpy as np

Sprites = tuple[tuple[str, tuple[str, ...]], ...]
"""Pairs each symbol of a board with the layers that draw it, from the bottom up."""

_COLOURS = {
    ".": (40, 40, 48),
    "#": (140, 140, 140),
    "+": (105, 105, 105),
    "r": (225, 45, 45),
    "y": (245, 200, 40),
    "o": (185, 130, 20),
    "g": (40, 190, 70),
    "i": (205, 232, 250),
    "w": (170, 205, 235),
    "b": (15, 35, 110),
}
# Each layer has eight rows of eight letters from `_COLOURS`. A dash is transparent.
_LAYERS = {
    "floor": "........ " * 8,
    "wall": "###+#### ###+#### ###+#### ++++++++ #######+ #######+ #######+ ++++++++",
    "target": "rrrrrrrr r------r r------r r------r r------r r------r r------r rrrrrrrr",
    "box": "-------- -yyyyyy- -yoyyoy- -yyooyy- -yyooyy- -yoyyoy- -yyyyyy- --------",
    "player": "-------- ---gg--- ---gg--- -gggggg- --gggg-- --gggg-- --g--g-- --------",
    "ice": "iiiiiiiw " * 7 + "wwwwwwww",
    "hole": "--bbbb-- -bbbbbb- bbbbbbbb bbbbbbbb bbbbbbbb bbbbbbbb -bbbbbb- --bbbb--",
    "flag": "-.rr---- -.rrrr-- -.rrrrr- -.rrrr-- -.rr---- -.------ -.------ --------",
}


@lru_cache(maxsize=1024)  # The episodes of a group pass through the same boards.
def draw(board: str, sprites: Sprites, cell_pixels: int) -> Image:
    """Draws a board, which has one line a row and one symbol a cell."""
    import numpy as np

    numbers = {symbol: number for number, (symbol, _) in enumerate(sprites)}
    cells = np.array([[numbers[symbol] for symbol in row] for row in board.split("\n")])
    tiles = _tiles(sprites, cell_pixels)[cells]  # [rows, columns, pixels, pixels, 3]
    return Image.of(tiles.swapaxes(1, 2).reshape(len(cells) * cell_pixels, -1, 3))


@cache
def _tiles(sprites: Sprites, cell_pixels: int) -> "np.ndarray":
    """Returns the sprites as an array of `[sprites, cell_pixels, cell_pixels, 3]`."""
    import numpy as np
    import PIL.Image

    tiles = []
    for _, layers in sprites:
        tile = np.zeros((8, 8, 3), np.uint8)
        for layer in layers:
            letters = np.array([list(row) for row in _LAYERS[layer].split()])
            for letter, colour in _COLOURS.items():
                tile[letters == letter] = colour
        # Averaging keeps the sprites distinct, even at one pixel a cell.
        resized = PIL.Image.fromarray(tile).resize((cell_pixels,) * 2, PIL.Image.Resampling.BOX)
        tiles.append(np.asarray(resized))
    return np.stack(tiles)
