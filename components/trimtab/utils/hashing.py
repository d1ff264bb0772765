"""Hashes and seeds that are the same in every process and on every machine."""

import hashlib
import json
from pathlib import Path


def digest(value: object) -> str:
    """Sixteen hex digits that stand for any JSON value, whatever the order of its keys."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def derive_seed(*parts: object) -> int:
    """A 63-bit seed for one draw, named by where in the run it happens."""
    return int(digest(parts), 16) >> 1


def digest_path(path: Path) -> str:
    """A hash of a file, or of a folder's visible files, that does not depend on where it lies."""
    if path.is_dir():
        entries = (entry for entry in path.iterdir() if not entry.name.startswith("."))
        return digest({entry.name: digest_path(entry) for entry in entries})
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]
