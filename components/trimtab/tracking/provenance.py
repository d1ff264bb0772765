"""Reads from git and `dvc.lock` which code and data a result came from."""

import hashlib
import json
import subprocess
from collections.abc import Iterable, Mapping
from functools import partial
from importlib.metadata import distribution, version
from pathlib import Path
from typing import Any

from ruamel.yaml.error import YAMLError

from trimtab.errors import DataError
from trimtab.utils.files import read_text
from trimtab.utils.yaml_aliases import load_yaml

COMMIT_TAG = "mlflow.source.git.commit"
_PACKAGES = ("trimtab", "torch", "transformers", "deepspeed")
_md5 = partial(hashlib.md5, usedforsecurity=False)


def git(folder: Path, *arguments: str) -> str | None:
    """Runs git in a folder. Returns its output, or None if it failed."""
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    return None if done.returncode else done.stdout.decode(errors="surrogateescape")


def version_tags(root: Path, code: str, env_version: str) -> dict[str, str]:
    """Returns MLflow tags for the versions of the libraries and of the user's code.

    Args:
        root: The workspace, whose git commit is recorded.
        code: The `code` hash of the stage's fingerprint.
        env_version: The environment's `version`.
    """
    tags = {f"version.{package}": version(package) for package in _PACKAGES}
    tags |= {"version.code": code, "version.env": env_version}
    commits = {COMMIT_TAG: _head(root), "version.trimtab_commit": _trimtab_commit()}
    return tags | {tag: commit for tag, commit in commits.items() if commit}


def _head(folder: Path) -> str:
    return (git(folder, "rev-parse", "--verify", "--quiet", "HEAD") or "").strip()


def _trimtab_commit() -> str:
    """Returns the commit of a checkout or of an install from git. A wheel has none."""
    if git(Path(__file__).parent, "ls-files", "--error-unmatch", Path(__file__).name):
        return _head(Path(__file__).parent)
    origin = json.loads(distribution("trimtab").read_text("direct_url.json") or "{}")
    return str(origin.get("vcs_info", {}).get("commit_id", ""))


def locked_stages(folder: Path) -> dict[str, Any]:
    """Returns each stage's entry in the folder's `dvc.lock`, if it has one."""
    lock = folder / "dvc.lock"
    try:
        recorded = (load_yaml(read_text(lock)) if lock.exists() else None) or {}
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
