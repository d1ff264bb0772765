"""Reads the pictures in the content parts of OpenAI, Anthropic, LangChain and transformers."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from trimtab.errors import ImageError
from trimtab.images import Content, Image, content_of

_TYPES = ("image", "image_url", "input_image")
_SOURCES = ("image_url", "source", "image", "url", "data", "base64")


def is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _TYPES


def read_image_part(part: Mapping[str, Any]) -> Image:
    """Reads a part's picture. Text is only ever base64, so a request cannot name a local file."""
    source: Any = part
    for _ in range(2):  # The source may be nested once, as in `image_url.url` or `source.data`.
        if isinstance(source, Mapping):
            source = next((source[key] for key in _SOURCES if source.get(key) is not None), None)
    if source is None:
        raise ImageError("a picture's part has no inline data, and Trimtab fetches no file by id")
    return read_inline(source)


def read_inline(source: Any) -> Image:
    """Reads base64 text, a `data:` URL, or any other value that `Image.of` takes."""
    return Image.from_base64(source) if isinstance(source, str) else Image.of(source)


def join_parts(pieces: Iterable[str | Image]) -> Content:
    """Builds a message's content from its parts. A line break separates two texts in a row."""
    spaced: list[str | Image] = []
    for piece in pieces:
        follows_text = spaced and isinstance(spaced[-1], str)
        spaced.append(f"\n{piece}" if follows_text and isinstance(piece, str) else piece)
    return content_of(*spaced)


def image_urls(body: Any) -> Iterator[str]:
    """Yields the URL, inline or not, of each picture anywhere in a request to OpenAI's APIs."""
    if isinstance(body, dict):
        given = body.get("image_url") if body.get("type") in (*_TYPES, None) else None
        if isinstance(url := given.get("url") if isinstance(given, dict) else given, str):
            yield url
        body = list(body.values())
    for item in body if isinstance(body, list) else ():
        yield from image_urls(item)
