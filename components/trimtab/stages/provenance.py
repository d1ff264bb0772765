"""Which code and which data a result came from."""

import subprocess
from importlib.metadata import version
from pathlib import Path

from trimtab.files import read_text
from trimtab.settings import parse_yaml
from trimtab.stages.context import Context

COMMIT_TAG = "mlflow.source.git.commit"
_PACKAGES = ("trimtab", "torch", "transformers", "deepspeed")


def code_tags(context: Context) -> dict[str, str]:
    tags = {f"version.{package}": version(package) for package in _PACKAGES}
    tags["version.code"] = context.fingerprint["code"]
    tags["version.env"] = context.make_env().version
    if commit := git(context.workspace.root, "rev-parse", "--verify", "--quiet", "HEAD"):
        tags[COMMIT_TAG] = commit.strip()
    return tags


def git(folder: Path, *arguments: str) -> str | None:
    """What it printed, or None if it failed."""
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    return None if done.returncode else done.stdout.decode(errors="surrogateescape")


def locked_hashes(folder: Path) -> dict[str, str]:
    """DVC's hash of each output, as the folder's `dvc.lock` records it."""
    lock = folder / "dvc.lock"
    recorded = (parse_yaml(read_text(lock), lock.name) if lock.exists() else None) or {}
    return {
        output["path"]: output["md5"]
        for stage in recorded.get("stages", {}).values()
        for output in stage.get("outs", ())
        if "md5" in output
    }
