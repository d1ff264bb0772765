"""Shrinks pictures for the report and for MLflow's traces, up to a limit on their total size."""

import base64
import io

from trimtab.images import Image

MAX_TOTAL_BYTES = 24 << 20
_MAX_EXACT_BYTES = 16 << 10
_MAX_SIDE = 640


class Thumbnails:
    """Makes each picture's `data:` URL once, until `MAX_TOTAL_BYTES` are used."""

    def __init__(self) -> None:
        self.urls: dict[Image, str] = {}
        self._used = 0

    def get(self, image: Image, is_copied: bool = False) -> str | None:
        """Returns a picture's URL, or None if there is no room left.

        Args:
            image: The picture. A small file is kept exactly, and a large one becomes a JPEG.
            is_copied: Whether the caller stores the URL at every use, so that every use counts.
        """
        if image in self.urls and not is_copied:
            return self.urls[image]
        if self._used >= MAX_TOTAL_BYTES:
            return None
        url = self.urls[image] = self.urls.get(image) or _shrink(image)
        self._used += len(url)
        return url


def _shrink(image: Image) -> str:
    if len(image.png) <= _MAX_EXACT_BYTES:
        return image.to_data_url()
    picture = image.to_pil()
    picture.thumbnail((_MAX_SIDE, _MAX_SIDE))
    picture.save(jpeg := io.BytesIO(), "JPEG", quality=70)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
