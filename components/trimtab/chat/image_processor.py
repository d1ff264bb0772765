"""Turns pictures into the token ids and the pixel tensors of a vision-language model."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import PIL.Image
from torch import Tensor

from trimtab.episodes import Ids, ImageToken, vocabulary_ids
from trimtab.errors import EpisodeError
from trimtab.images import Image

_PIXEL_INPUTS = ("pixel_values", "pixel_attention_mask", "image_grid_thw")


class _Expansion(NamedTuple):
    ids: Ids
    """What replaces a placeholder: one image token for each slot, and any tokens around them."""
    grid: tuple[int, int] | None


class ImageProcessor:
    """Wraps a transformers processor, whose tokens for a picture depend only on its size.

    Args:
        processor: The model's processor.
        hash: A hash of its settings.
        banned_ids: The placeholders of pictures and videos, which no reply may hold.
    """

    def __init__(self, processor: Any, hash: str, banned_ids: Ids) -> None:
        self._processor, self.hash, self.banned_ids = processor, hash, banned_ids
        self.placeholder: str = processor.image_token
        self._placeholder_id: int = processor.image_token_id
        self._expansion = lru_cache(maxsize=4096)(self._expand_size)
        # The episodes of a group show the same picture, and can share its tokens.
        self._tokens = lru_cache(maxsize=256)(self._make_tokens)

    def pixels(self, image: Image) -> dict[str, Tensor]:
        """Returns the arguments of the model's `get_image_features` for one picture."""
        processed = self._processor.image_processor([image.to_pil()], return_tensors="pt")
        return {name: processed[name] for name in _PIXEL_INPUTS if name in processed}

    def count_slots(self, image: Image) -> int:
        """Returns how many feature vectors a picture has."""
        return self._expansion(image.width, image.height).ids.count(self._placeholder_id)

    def tokens(self, image: Image) -> Ids:
        """Returns the ids that stand for a picture, with an `ImageToken` for each slot."""
        return self._tokens(image)

    def expand(self, ids: Ids, images: Sequence[Image]) -> Ids:
        """Replaces each placeholder in a prompt by the tokens of the next picture."""
        if (count := ids.count(self._placeholder_id)) != len(images):
            raise EpisodeError(
                f"the chat template shows {count} of the conversation's {len(images)} pictures"
            )
        expanded, start = list[int](), 0
        for image in images:
            at = ids.index(self._placeholder_id, start)
            expanded += ids[start:at] + self.tokens(image)
            start = at + 1
        return (*expanded, *ids[start:])

    def collapse(self, ids: Ids, images: Sequence[Image]) -> Ids:
        """Undoes `expand`. The ids may have lost their pictures, as stored ones have."""
        ids, collapsed, start = vocabulary_ids(ids), list[int](), 0
        for image in images:
            expansion = self._expansion(image.width, image.height).ids
            at = ids.index(self._placeholder_id, start) - expansion.index(self._placeholder_id)
            collapsed += (*ids[start:at], self._placeholder_id)
            start = at + len(expansion)
        return (*collapsed, *ids[start:])

    def _make_tokens(self, image: Image) -> Ids:
        ids, grid = self._expansion(image.width, image.height)
        slots = iter(range(len(ids)))
        return tuple(
            ImageToken.of(each, image, next(slots), grid) if each == self._placeholder_id else each
            for each in ids
        )

    def _expand_size(self, width: int, height: int) -> _Expansion:
        blank = PIL.Image.new("RGB", (width, height))
        try:
            output = self._processor(
                images=[blank], text=[self.placeholder], add_special_tokens=False
            )
        except ValueError as error:
            raise EpisodeError(
                f"the model's processor refuses a picture of {width}x{height} pixels: {error}"
            ) from error
        grid = None
        if "image_grid_thw" in output:
            merged = self._processor.image_processor.merge_size
            _, rows, columns = map(int, output["image_grid_thw"][0])
            grid = rows // merged, columns // merged
        return _Expansion(tuple(map(int, output["input_ids"][0])), grid)
