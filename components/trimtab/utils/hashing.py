"""Computes hashes and seeds that are the same in every process and on every machine."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path

from trimtab.images import name_image


def digest(value: object) -> str:
    """Returns a 16-digit hex hash of a JSON value. The order of its keys does not matter.

    A picture in the value counts as its hash.
    """
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), default=name_image)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def digest_text(text: str) -> str:
    """Hashes a text. If it is a JSON object or list, its key order and spacing do not matter."""
    if text.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return digest(json.loads(text))
    return digest(text)


def derive_seed(*parts: object) -> int:
    """Returns a 63-bit seed from JSON values, such as the run's seed, a stage and an iteration."""
    return int(digest(parts), 16) >> 1


def digest_path(path: Path) -> str:
    """Hashes the contents of a file, or the names and contents of a folder's non-hidden files."""
    if path.is_dir():
        entries = (entry for entry in path.iterdir() if not entry.name.startswith("."))
        return digest({entry.name: digest_path(entry) for entry in entries})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
