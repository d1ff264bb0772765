"""Lays out chains of tokens as a model's inputs, with the features of any pictures among them."""

from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from trimtab.episodes import ImageToken, has_images, vocabulary_ids
from trimtab.images import Image
from trimtab.models.devices import to_device
from trimtab.models.prefix_tree import Branch
from trimtab.models.vision import vision_of


class Inputs(NamedTuple):
    """Holds the inputs of one forward pass."""

    tokens: Tensor
    """The ids in the vocabulary, [rows, length]."""
    positions: Tensor
    """The position ids, [rows, length], or [3, rows, length] for pictures under M-RoPE."""
    slots: Sequence[tuple[int, ImageToken]] = ()
    """Each token of a picture, after its index in the flattened `tokens`."""

    @classmethod
    def of(cls, branches: Sequence[Branch], device: torch.device, rows: int = 1) -> Self:
        """Concatenates the branches' tokens, and cuts them into `rows` equal rows."""
        tokens: Sequence[int] = list(chain.from_iterable(branch.tokens for branch in branches))
        positions = np.concatenate(
            [np.arange(each.start + each.shift, len(each.path) + each.shift) for each in branches]
        )
        slots = []
        if has_images(tokens):
            slots = [(at, each) for at, each in enumerate(tokens) if isinstance(each, ImageToken)]
            tokens = vocabulary_ids(tokens)
            if slots[0][1].grid:
                positions = _mrope_positions(branches, positions, slots)
        ids = np.array(tokens, np.int64).reshape(rows, -1)
        positions = positions.reshape(*positions.shape[:-1], *ids.shape)
        return cls(to_device(ids, device), to_device(positions, device), slots)


def run_body(model: PreTrainedModel, inputs: Inputs, **options: Any) -> Tensor:
    """Returns the last hidden states, [rows, length, hidden]. `options` go to the model."""
    tokens, positions, slots = inputs
    if not slots:
        output = model.base_model(input_ids=tokens, position_ids=positions, **options)
    else:
        embedded = _embed(model, tokens, slots)
        output = model.get_decoder()(position_ids=positions, **embedded, **options)
    hidden: Tensor = output.last_hidden_state
    return hidden


def _embed(
    model: PreTrainedModel, tokens: Tensor, slots: Sequence[tuple[int, ImageToken]]
) -> dict[str, Any]:
    """Embeds the tokens, and writes features over those of pictures. Each is encoded once."""
    vision = vision_of(model)
    assert vision, "Only a model that takes pictures has a tokenizer that writes their tokens."
    images: list[Image] = list({token.image.hash: token.image for _, token in slots}.values())
    starts = np.cumsum([0, *map(vision.processor.count_slots, images)]).tolist()
    start_of = {image.hash: start for image, start in zip(images, starts, strict=False)}
    pairs = np.array([(at, start_of[token.image.hash] + token.slot) for at, token in slots])
    places, chosen = to_device(pairs.T, tokens.device)
    features, *deepstack = vision.encode(model, images).index_select(1, chosen)
    embeddings = model.get_input_embeddings()(tokens.flatten()).index_copy(0, places, features)
    arguments: dict[str, Any] = {"inputs_embeds": embeddings.unflatten(0, tokens.shape)}
    if deepstack:
        mask = torch.zeros_like(tokens, dtype=torch.bool)
        mask.view(-1).index_fill_(0, places, True)
        arguments |= {"visual_pos_masks": mask, "deepstack_visual_embeds": deepstack}
    return arguments


def _mrope_positions(
    branches: Sequence[Branch],
    positions: NDArray[np.int64],
    slots: Sequence[tuple[int, ImageToken]],
) -> NDArray[np.int64]:
    """Returns [3, tokens]. In a picture that starts at p, a slot has p, p + row and p + column."""
    ends = np.cumsum([len(branch.tokens) for branch in branches])
    three = np.tile(positions, (3, 1))
    for at, token in slots:
        if token.shift:
            three[:, at + 1 : ends[ends.searchsorted(at, "right")]] += token.shift
    places, numbers, widths = np.array(
        [(at, token.slot, token.grid[1]) for at, token in slots if token.grid]
    ).T
    three[:, places] += np.stack([0 * numbers, *np.divmod(numbers, widths)]) - numbers
    return three
