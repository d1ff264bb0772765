"""`trimtab data fetch`."""

from pathlib import Path

from trimtab.datasets.downloads import fetch, missing_files
from trimtab.errors import SettingsError
from trimtab.progress import ProgressCallback
from trimtab.workspace import Workspace
from trimtab_flows.dvc import track


def main(name: str, to: Path | None, mirror: str | None) -> None:
    workspace, folder = Workspace.current(), to or Path("data", name)
    if workspace.root.resolve() not in folder.resolve().parents or folder.is_file():
        raise SettingsError(f"DVC can track only a folder inside the workspace, and not {folder}.")
    if not missing_files(name, folder):
        print(f"{folder} is there already, and is left as it is.")
    else:
        with ProgressCallback() as callback:
            fetch(name, folder, workspace.state / "downloads", mirror, callback)
    track(workspace, folder)
    print(f"DVC tracks {folder}. Commit {folder}.dvc to keep this version.")
