"""Reads from git and `dvc.lock` which code and data a result came from."""

import hashlib
import json
import subprocess
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from trimtab.errors import DataError
from trimtab.utils.files import read_text

COMMIT_TAG = "mlflow.source.git.commit"
_md5 = partial(hashlib.md5, usedforsecurity=False)


def git(folder: Path, *arguments: str) -> str | None:
    """Runs git in a folder. Returns its output, or None if it failed."""
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    return None if done.returncode else done.stdout.decode(errors="surrogateescape")


def locked_stages(folder: Path) -> dict[str, Any]:
    """Returns each stage's entry in the folder's `dvc.lock`, if it has one."""
    lock = folder / "dvc.lock"
    try:
        recorded = (YAML(typ="safe").load(read_text(lock)) if lock.exists() else None) or {}
    except YAMLError as error:
        raise DataError(f"{lock} is not valid YAML. Does it have a merge conflict?") from error
    return dict(recorded.get("stages", {}))


def locked_hashes(folder: Path) -> dict[str, str]:
    """Returns DVC's hash of each output, as the folder's `dvc.lock` records it."""
    stages = locked_stages(folder).values()
    return hashes_by_path(output for stage in stages for output in stage.get("outs", ()))


def hashes_by_path(entries: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    """Turns a stage's `deps` or `outs` in `dvc.lock` into a mapping from path to hash."""
    return {entry["path"]: entry["md5"] for entry in entries if "md5" in entry}


def dvc_hash(path: Path) -> str | None:
    """Hashes a file or folder as DVC does, without importing DVC. A missing path gives None."""
    if path.is_dir():
        names = sorted(str(file.relative_to(path)) for file in path.rglob("*") if file.is_file())
        listing = json.dumps([{"md5": dvc_hash(path / name), "relpath": name} for name in names])
        return f"{_md5(listing.encode()).hexdigest()}.dir"
    if not path.exists():
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, _md5).hexdigest()
