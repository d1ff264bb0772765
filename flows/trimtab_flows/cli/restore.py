"""`trimtab restore`."""

import shlex
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from trimtab.errors import DataError, SettingsError
from trimtab.registry.lineage import LINEAGE, WARM_START_TAG
from trimtab.registry.versions import files_of, find_version, uri_of
from trimtab.settings import load_settings
from trimtab.tracking.provenance import COMMIT_TAG, git
from trimtab.tracking.settings import REGISTRY_SCHEME
from trimtab.tracking.store import open_store
from trimtab.utils.files import atomic_write
from trimtab.workspace import Workspace
from trimtab_flows.cli.init import make_repositories
from trimtab_flows.dvc import fetch_into


def main(version: str, folder: Path) -> None:
    workspace = Workspace.current()
    if folder.exists():
        raise SettingsError(f"{folder} already exists. Choose another folder.")
    uri = uri_of(load_settings(workspace.params).registry.name, version)
    with open_store(workspace.state) as store, TemporaryDirectory() as stored:
        found = find_version(store, uri)
        files = files_of(store, found)
        if not files.list_artifacts(LINEAGE):
            raise DataError(f"{uri} has no dvc.lock with it: `trimtab run` did not register it.")
        lineage = files.download_artifacts(LINEAGE, stored)
        with atomic_write(folder.absolute()) as draft:
            draft.mkdir()
            code = _check_out(workspace.root, found.tags.get(COMMIT_TAG), draft)
            make_repositories(draft)
            shutil.copytree(lineage, draft, dirs_exist_ok=True)
            fetch_into(Workspace(draft), workspace)
    print(f"{folder} has the settings and data of models:/{found.name}/{found.version}. {code}")
    starts = (found.tags.get(tag, "") for tag in ("base_model", WARM_START_TAG))
    if any(each.startswith(REGISTRY_SCHEME) for each in starts) and not store.is_shared:
        registry = shlex.quote(store.client.tracking_uri)
        print(f"It starts from a registered version. To rerun it: MLFLOW_TRACKING_URI={registry}")


def _check_out(root: Path, commit: str | None, target: Path) -> str:
    """Checks out the user's own files from git, and returns a sentence that says how it went."""
    if commit is None:
        return "No commit was recorded, so files of your own are not among them."
    if git(root, "cat-file", "-e", "--end-of-options", f"{commit}^{{commit}}") is None:
        return f"Files of your own are in the commit {commit}, which this repository lacks."
    for step in (("clone", "--no-checkout", str(root), "."), ("checkout", "--detach", commit)):
        if git(target, *step) is None:
            raise DataError(f"git cannot check out {commit} from {root}.")
    return f"Its other files are those of the commit {commit[:12]}."
