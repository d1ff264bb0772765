"""Reads the pictures that a record lists beside its messages, as ShareGPT and LLaVA files do."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trimtab.chat.image_parts import read_inline
from trimtab.datasets.importers.fields import Fields, as_sources
from trimtab.datasets.importers.messages import IMAGE_PLACEHOLDER, LoggedMessage
from trimtab.datasets.records import IMAGE_FIELDS, RecordError, records_with_images
from trimtab.datasets.storage import is_episode_file
from trimtab.errors import DataError
from trimtab.images import Image, content_of, pieces_of


def place_images(chat: Sequence[LoggedMessage], record: Fields, folder: Path) -> None:
    """Puts a record's pictures at its placeholders, or else before the user's first words.

    Args:
        chat: The record's messages, which are changed in place.
        record: The record, whose `images` or `image` is read.
        folder: The folder that relative paths start from.
    """
    inputs = [each for each in chat if each.role in ("user", "tool")]
    places = sum(each.text.count(IMAGE_PLACEHOLDER) for each in inputs)
    # `image` may also name a container, so it counts only with a placeholder.
    sources = as_sources(record.take(*IMAGE_FIELDS if places else ["images"]))
    if not sources and not any(each.awaits_image for each in inputs):
        return
    if (places and places != len(sources)) or not inputs:
        raise RecordError(f"bad_content: it lists {len(sources)} pictures for {places} places")
    images = (record.image_budget.add(_read(source, folder)) for source in sources)
    if not places:
        inputs[0].set_content(content_of(*images, inputs[0].content))
    for message in inputs if places else ():
        message.set_content(content_of(*_filled(message, images)))


def _filled(message: LoggedMessage, images: Iterator[Image]) -> Iterator[str | Image]:
    for piece in pieces_of(message.content):
        if isinstance(piece, Image):
            yield piece
            continue
        first, *others = piece.split(IMAGE_PLACEHOLDER)
        yield first
        for text in others:
            yield from (next(images), text)


def _read(source: Any, folder: Path) -> Image:
    return Image.of(folder / source) if _is_path(source) else read_inline(source)


def _is_path(source: Any) -> bool:
    """Base64 has no dots, and a file's name has one before its suffix."""
    is_url = isinstance(source, str) and (source.startswith("data:") or "://" in source)
    return isinstance(source, str) and "." in source and not is_url


def image_files(log: Path) -> list[Path]:
    """Returns the existing files that a log's records list, so that they can be fingerprinted."""
    paths: set[Path] = set()
    with suppress(DataError):  # The import reports a log or a record that cannot be read.
        for record in () if is_episode_file(log) else records_with_images(log):
            with suppress(RecordError):
                fields = Fields(record.read())
                sources = (each for name in IMAGE_FIELDS for each in as_sources(fields.take(name)))
                paths.update(log.parent / source for source in sources if _is_path(source))
    return sorted(filter(os.path.isfile, paths))
