"""`trimtab rollback`."""

from trimtab.registry.promotion import roll_back
from trimtab.settings import load_settings
from trimtab.tracking.store import open_store
from trimtab.workspace import Workspace


def main(reason: str) -> None:
    workspace = Workspace.current()
    name = load_settings(workspace.params).registry.name
    with open_store(workspace.state) as store:
        print(roll_back(store, name, reason))
