"""Reads pictures, and builds the content of the messages that hold them.

A message's `content` is a string, unless it has pictures. Then it is a list of parts, each
`{"type": "text", "text": str}` or `{"type": "image", "image": Image}`. Pillow and NumPy are
imported only when a picture is read.
"""

import base64
import hashlib
import io
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from trimtab.errors import ImageError

if TYPE_CHECKING:
    import PIL.Image

Content = str | list[dict[str, Any]]

MAX_BYTES = 20 * 2**20
"""The limit on a picture's file."""
MAX_PIXELS = 4096 * 4096
"""The limit on a picture's width times its height."""
MAX_TOTAL_PIXELS = 8 * MAX_PIXELS
"""The limit on the distinct pictures of one observation, request or logged record together."""

_FORMATS = ("PNG", "JPEG", "WEBP")
_ADDRESS = re.compile(r"\s*[A-Za-z][\w+.-]*://")
_DATA_URL = re.compile(r"data:[^,]{0,200};base64,", re.IGNORECASE)


@dataclass(frozen=True)
class Image:
    """Holds an RGB picture. Two are equal exactly when their pixels and shapes are."""

    hash: str
    """A hash of the pixels and the shape, which names the picture in stored JSON."""
    width: int = field(compare=False)
    height: int = field(compare=False)
    png: bytes = field(compare=False, repr=False)

    @staticmethod
    def of(source: Any) -> "Image":
        """Reads a picture, turns it upright by its EXIF tag, and puts white behind transparency.

        Args:
            source: A PIL image, an array of `[height, width]` or `[height, width, channels]`, or
                a PNG, JPEG or WebP file as bytes, a path or a `data:` URL. An array holds uint8,
                uint16, booleans, other integers from 0 to 255, or floats from 0 to 1.

        Raises:
            ImageError: The picture is corrupt, or is past `MAX_BYTES` or `MAX_PIXELS`.
        """
        if isinstance(source, Image):
            return source
        if isinstance(source, str) and _DATA_URL.match(source):
            return Image.from_base64(source)
        if isinstance(source, str | os.PathLike):
            data = _read_file(source)
            try:
                return Image.of(data)
            except ImageError as error:
                raise ImageError(f"{error} (in {os.fspath(source)!r:.200})") from None
        if not isinstance(source, bytes | bytearray | memoryview):
            return _convert(source)
        _check_bytes(len(source))
        key = hashlib.sha256(source).digest()
        if (image := _DECODED.get(key)) is None:
            image = _DECODED[key] = _convert(bytes(source))
        return image

    @staticmethod
    def from_base64(text: Any) -> "Image":
        """Reads a picture that is given inline, as base64 or as a `data:` URL."""
        if not isinstance(text, str):
            raise ImageError(f"a picture should be base64 text, and one is {text!r:.60}")
        refuse_address(text)
        _check_bytes(len(text) * 3 // 4 - 2**19)  # This allows for a header and line breaks.
        start = header.end() if (header := _DATA_URL.match(text)) else 0
        try:
            data = base64.b64decode(re.sub(r"\s+", "", text[start:]), validate=True)
        except ValueError:
            raise ImageError(f"a picture is not valid base64: {text[:60]!r}") from None
        return Image.of(data)

    def to_pil(self) -> "PIL.Image.Image":
        """Returns a new PIL image in RGB. It raises an ImageError if a stored file is damaged."""
        import PIL.Image

        _check_size(self.width, self.height)
        try:
            return PIL.Image.open(io.BytesIO(self.png), formats=["PNG"]).convert("RGB")
        except (OSError, SyntaxError, ValueError):
            raise ImageError(f"the stored picture {self.hash} is corrupt") from None

    def to_data_url(self) -> str:
        """Returns the picture as OpenAI's API and a browser take it inline."""
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"

    def __str__(self) -> str:
        return f"[picture {self.hash[:12]}, {self.width}x{self.height}]"


# An agent sends its earlier pictures again with every request. They are decoded and held once.
_DECODED = WeakValueDictionary[bytes, Image]()


class ImageBudget:
    """Counts the pictures of one observation, request or record against `MAX_TOTAL_PIXELS`."""

    def __init__(self) -> None:
        self._seen: set[Image] = set()
        self._pixels = 0

    def add(self, image: Image) -> Image:
        """Returns the picture, or raises an ImageError if it is one too many."""
        if image not in self._seen:
            self._seen.add(image)
            self._pixels += image.width * image.height
        if self._pixels > MAX_TOTAL_PIXELS:
            raise ImageError(
                f"{len(self._seen)} pictures have {self._pixels:,} pixels together, and the limit "
                f"is {MAX_TOTAL_PIXELS:,}"
            )
        return image


class ImageTable:
    """Restores the pictures of a stored file, which holds each PNG once, under its hash."""

    def __init__(self, pngs: Mapping[str, bytes]) -> None:
        # A PNG's header has its width and height at these offsets, so nothing is decoded.
        self.images = {
            name: Image(name, int.from_bytes(png[16:20]), int.from_bytes(png[20:24]), png)
            for name, png in pngs.items()
        }

    def get(self, name: str) -> Image:
        if name not in self.images:
            raise ImageError(f"the picture {name!s:.40} is missing from the file")
        return self.images[name]

    def restore(self, messages: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns stored messages with their pictures in place of the hashes."""
        return map_images(messages, lambda name: image_part(self.get(name)))


def take_new(images: Iterable[Image], seen: set[str]) -> list[Image]:
    """Returns the distinct pictures whose hashes are not in `seen`, and adds those to it."""
    new = list(dict.fromkeys(image for image in images if image.hash not in seen))
    seen.update(image.hash for image in new)
    return new


def content_of(*pieces: Content | Image) -> Content:
    """Concatenates texts, pictures and contents. The result is a string unless it has a picture.

    Adjacent texts become one part, and no part is empty, so equal contents compare as equal.
    """
    parts: list[dict[str, Any]] = []
    for piece in (each for given in pieces for each in pieces_of(given)):
        if isinstance(piece, Image):
            parts.append(image_part(piece))
        elif parts and parts[-1]["type"] == "text":
            parts[-1]["text"] += piece
        elif piece:
            parts.append({"type": "text", "text": piece})
    if any(part["type"] == "image" for part in parts):
        return parts
    return parts[0]["text"] if parts else ""


def with_images(text: str, images: Sequence[Image]) -> Content:
    """Returns a text followed by pictures."""
    return content_of(text, *images) if images else text


def join_contents(separator: str, contents: Iterable[Content | Image]) -> Content:
    """Joins contents as `str.join` joins texts."""
    listed: list[Any] = list(contents)
    if all(isinstance(content, str) for content in listed):
        return separator.join(listed)
    return content_of(*[piece for content in listed for piece in (separator, content)][1:])


def pieces_of(content: Content | Image) -> list[str | Image]:
    """Returns a content's texts and pictures, in order."""
    if isinstance(content, str | Image):
        return [content]
    return [part["image"] if part["type"] == "image" else part["text"] for part in content]


def content_text(content: Content, picture: str | None = None) -> str:
    """Returns a content as text, with `picture` or else a short label in each picture's place."""
    return "".join(
        str(piece) if picture is None or isinstance(piece, str) else picture
        for piece in pieces_of(content)
    )


def images_of(messages: Iterable[Mapping[str, Any]]) -> list[Image]:
    """Returns the pictures of a chat in order, including repeats."""
    return [
        part["image"]
        for message in messages
        if isinstance(message.get("content"), list)
        for part in message["content"]
        if _is_image(part)
    ]


def is_picture(value: object) -> bool:
    """Whether a value can only be meant as a picture, unlike an array, bytes or a path."""
    pillow = sys.modules.get("PIL.Image")
    return isinstance(value, (Image, pillow.Image) if pillow else Image)


def map_images(
    messages: Iterable[dict[str, Any]], to_part: Callable[[Any], dict[str, Any]]
) -> list[dict[str, Any]]:
    """Returns the messages with `to_part(part["image"])` in place of each picture's part."""
    return [
        message | {"content": [to_part(p["image"]) if _is_image(p) else p for p in content]}
        if isinstance(content := message.get("content"), list)
        else message
        for message in messages
    ]


def image_part(image: Image | str) -> dict[str, Any]:
    """Returns the part for a picture, or for its hash in stored JSON."""
    return {"type": "image", "image": image}


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image" and "image" in part


def name_image(value: object) -> str:
    """Names a picture by its hash. It is the `default` of `json.dumps` for messages."""
    if isinstance(value, Image):
        return value.hash
    raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")


def refuse_address(text: str) -> None:
    """Raises an ImageError if the text is a URL that would have to be fetched."""
    if _ADDRESS.match(text):
        # The address is not quoted, since it may hold a signed token.
        raise ImageError(
            "a picture is given by its address, which Trimtab never fetches. Give it inline"
        )


def _check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise ImageError(f"a picture's file is larger than the limit of {MAX_BYTES >> 20} MiB")


def _check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise ImageError(
            f"a picture has {width}x{height} pixels, and must have from 1 to {MAX_PIXELS:,}"
        )


def _read_file(source: "str | os.PathLike[str]") -> bytes:
    refuse_address(name := os.fspath(source))
    try:
        if not Path(name).is_file():  # Reading a pipe or a device might never end.
            raise ImageError(f"the picture {name!r:.200} is not a file")
        with Path(name).open("rb") as file:
            return file.read(min(Path(name).stat().st_size, MAX_BYTES + 1))
    except OSError as error:
        raise ImageError(f"the picture {name!r:.200} cannot be read: {error.strerror}") from None


def _convert(source: Any) -> Image:
    import PIL.Image

    try:
        rgb = _to_rgb(_open(source))
    except ImageError:
        raise
    except PIL.Image.DecompressionBombError:
        raise ImageError(f"a picture has far more pixels than the limit, {MAX_PIXELS:,}") from None
    except PIL.UnidentifiedImageError:
        raise ImageError("a picture is corrupt, or is not a PNG, JPEG or WebP file") from None
    except Exception as error:  # Pillow's decoders raise errors of many types.
        raise ImageError(f"a picture is corrupt: {str(error) or type(error).__name__}") from None
    pixels = hashlib.sha256(f"{rgb.width}x{rgb.height}:".encode())
    pixels.update(rgb.tobytes())
    rgb.info = {}  # The PNG holds the pixels and nothing else.
    rgb.save(png := io.BytesIO(), "PNG", compress_level=1)
    return Image(pixels.hexdigest()[:32], rgb.width, rgb.height, png.getvalue())


def _open(source: Any) -> "PIL.Image.Image":
    """Returns an upright copy. A file's size is checked from its header, before it is decoded."""
    import PIL.Image
    import PIL.ImageOps

    if isinstance(source, bytes):
        source = PIL.Image.open(io.BytesIO(source), formats=_FORMATS)
        # A camera's JPEG may hold a preview as a second frame.
        if source.format != "MPO" and getattr(source, "is_animated", False):
            raise ImageError("a picture is an animation. Give its frames as separate pictures")
    if not isinstance(source, PIL.Image.Image):
        return _from_array(source)
    _check_size(*source.size)
    return PIL.ImageOps.exif_transpose(source)


def _to_rgb(picture: "PIL.Image.Image") -> "PIL.Image.Image":
    import numpy as np
    import PIL.Image

    if picture.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255.
        values, clear = np.asarray(picture), picture.info.get("transparency")
        picture = _from_array(values)
        if clear is not None:
            picture.putalpha(_from_array(values != clear))
    if picture.has_transparency_data:
        rgba = (picture.convert("LA") if picture.mode == "La" else picture).convert("RGBA")
        picture = PIL.Image.new("RGB", rgba.size, "white")
        picture.paste(rgba, mask=rgba)
    return picture if picture.mode == "RGB" else picture.convert("RGB")


def _from_array(source: Any) -> "PIL.Image.Image":
    import numpy as np
    import PIL.Image

    if not hasattr(source, "__array__"):
        raise ImageError(
            f"a picture should be a PIL image, an array, bytes or a path, and one is {source!r:.60}"
        )
    array = np.asarray(source)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.ndim not in (2, 3) or array.shape[2:] not in ((), (2,), (3,), (4,)):
        raise ImageError(
            f"a picture's array has the shape {list(array.shape)}, and should have "
            "[height, width] or [height, width, channels], with up to 4 channels"
        )
    _check_size(array.shape[1], array.shape[0])
    kind, size = array.dtype.kind, array.dtype.itemsize
    if (kind, size) == ("u", 2):
        array = array >> 8
    elif array.dtype != np.uint8:
        top = 1 if kind in "bf" else 255
        if kind not in "bfiu" or not 0 <= array.min() <= array.max() <= top:
            raise ImageError(f"a picture's array of {array.dtype} needs values from 0 to {top}")
        array = np.rint(array * np.float32(255)) if top == 1 else array
    return PIL.Image.fromarray(array.astype(np.uint8))
