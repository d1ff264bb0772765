"""Which code and which data a result came from."""

import subprocess
from pathlib import Path

from ruamel.yaml import YAML

from trimtab.utils.files import read_text

COMMIT_TAG = "mlflow.source.git.commit"


def git(folder: Path, *arguments: str) -> str | None:
    """What it printed, or None if it failed."""
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, check=False)
    return None if done.returncode else done.stdout.decode(errors="surrogateescape")


def locked_hashes(folder: Path) -> dict[str, str]:
    """DVC's hash of each output, as the folder's `dvc.lock` records it."""
    lock = folder / "dvc.lock"
    recorded = (YAML(typ="safe").load(read_text(lock)) if lock.exists() else None) or {}
    return {
        output["path"]: output["md5"]
        for stage in recorded.get("stages", {}).values()
        for output in stage.get("outs", ())
        if "md5" in output
    }
