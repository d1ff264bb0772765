"""Encodes pictures with a model's vision tower, and caches what need not be computed again."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from trimtab.chat.image_processor import ImageProcessor
from trimtab.errors import DataError
from trimtab.images import Image

_ATTRIBUTE = "trimtab_vision"

_Key = tuple[str, str]
_Tensors = Mapping[str, Tensor]


class ImageCache:
    """Holds tensors in CPU memory within a byte budget, and evicts the least recently used."""

    def __init__(self, budget: int) -> None:
        self.budget, self.bytes = budget, 0
        self._entries = OrderedDict[_Key, _Tensors]()
        self._lock = threading.Lock()  # Asynchronous rollouts sample during an update.

    def get(self, key: _Key) -> _Tensors | None:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: _Key, tensors: _Tensors) -> None:
        with self._lock:
            self.bytes += _size(tensors) - _size(self._entries.pop(key, {}))
            self._entries[key] = tensors
            while self.bytes > self.budget:
                self.bytes -= _size(self._entries.popitem(last=False)[1])


CACHE = ImageCache(0)
"""The process has one, so that sampler, policy, reference and critic share their features."""


@dataclass(frozen=True)
class Vision:
    """Holds what a model needs to encode pictures."""

    processor: ImageProcessor
    key: str | None
    """A hash of the processor and a frozen tower's weights, or None if the tower is trained."""

    def encode(self, model: PreTrainedModel, images: Sequence[Image]) -> Tensor:
        """Returns the features of distinct pictures, one after the other.

        Returns:
            A tensor of [levels, slots, hidden]. Level 0 replaces the token embeddings. Qwen3-VL
            has further levels, which are added to the outputs of its first layers.
        """
        if self.key is None:
            return self._run_tower(model, images, list(map(self._cached_pixels, images)))
        found = {image: CACHE.get((self.key, image.hash)) for image in images}
        features = {image: each["features"] for image, each in found.items() if each}
        missing = [image for image in images if image not in features]
        if hasattr(next(model.parameters()), "ds_id"):
            batches = [missing or [images[0]]]  # Under ZeRO-3 all ranks must make the same calls.
        elif model.device.type == "cpu":
            # A picture's rounding must not depend on its batch, or a resumed run would differ.
            batches = [[image] for image in missing]
        else:
            batches = [missing] if missing else []
        for batch in batches:
            with torch.no_grad():
                encoded = self._run_tower(model, batch, list(map(self.processor.pixels, batch)))
            parts = encoded.split(list(map(self.processor.count_slots, batch)), dim=1)
            for image, part in zip(batch, parts, strict=True):
                features[image] = part.to("cpu", copy=True)
                CACHE.put((self.key, image.hash), {"features": features[image]})
        return torch.cat([features[image] for image in images], dim=1).to(model.device)

    def _cached_pixels(self, image: Image) -> _Tensors:
        key = self.processor.hash, image.hash
        if (pixels := CACHE.get(key)) is None:
            CACHE.put(key, pixels := self.processor.pixels(image))
        return pixels

    def _run_tower(
        self, model: PreTrainedModel, images: Sequence[Image], pixels: Sequence[_Tensors]
    ) -> Tensor:
        # Idefics3 takes [prompts, tiles, ...], so all tiles go in as one prompt's.
        axis = int(model.config.model_type == "idefics3")
        inputs = {
            name: torch.cat([each[name] for each in pixels], axis).to(model.device)
            for name in pixels[0]
        }
        inputs["pixel_values"] = inputs["pixel_values"].to(model.dtype)
        output = cast(Any, model.base_model).get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        features = torch.stack([torch.cat(list(level)) for level in levels])
        if features.shape[1] != (slots := sum(map(self.processor.count_slots, images))):
            raise DataError(
                f"The model's vision tower gives {features.shape[1]} feature vectors where its "
                f"processor writes {slots} image tokens. Check model.vision.processor."
            )
        return features


def attach_vision(
    model: PreTrainedModel, processor: ImageProcessor, train_tower: bool, cache_bytes: int
) -> None:
    """Lets a model take pictures, and freezes its tower unless `train_tower` is set."""
    CACHE.budget, key = cache_bytes, None
    if not train_tower:
        weights = hashlib.sha256(f"{processor.hash} {model.dtype} {model.device.type}".encode())
        for parameter in freeze_tower(model):
            weights.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
        key = weights.hexdigest()
    setattr(model, _ATTRIBUTE, Vision(processor, key))


def vision_of(model: PreTrainedModel) -> Vision | None:
    """Returns what `attach_vision` attached, if the model takes pictures."""
    return vars(model).get(_ATTRIBUTE)


def freeze_tower(model: PreTrainedModel) -> list[torch.nn.Parameter]:
    """Freezes and returns the parameters of the vision tower and of its connector."""
    text = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    tower = [each for each in model.parameters() if each not in text]
    for parameter in tower:
        parameter.requires_grad_(False)
    return tower


@cache
def plain_image() -> Image:
    """Returns a small picture of one colour, which every way of resizing leaves the same."""
    return Image.of(np.full((64, 64, 3), (200, 90, 40), np.uint8))


def _size(tensors: _Tensors) -> int:
    return sum(each.nbytes for each in tensors.values())
