"""`trimtab data fetch`."""

from pathlib import Path

from trimtab.datasets.downloads import fetch, files_of
from trimtab.errors import SettingsError
from trimtab.progress import ProgressCallback
from trimtab.workspace import Workspace
from trimtab_flows.dvc import track


def main(name: str, to: Path | None, mirror: str | None) -> None:
    workspace, folder = Workspace.current(), to or Path("data", name)
    files_of(name)
    if workspace.root.resolve() not in folder.resolve().parents or folder.is_file():
        raise SettingsError(f"DVC can track only a folder inside the workspace, and not {folder}.")
    if folder.exists() and any(folder.iterdir()):
        print(f"{folder} is there already, and is left as it is.")
    else:
        with ProgressCallback() as callback:
            fetch(name, folder, workspace.state / "downloads", mirror, callback)
    track(workspace, folder)
    print(f"DVC tracks {folder}. Commit {folder}.dvc to keep this version.")
