"""Points the next run at the champion and at fresh training tasks."""

import sys

from trimtab.files import read_text, write_text
from trimtab.settings import Settings, dump_yaml, parse_yaml
from trimtab.tracking.registry import uri_of
from trimtab.tracking.store import open_store
from trimtab.tracking.succession import Succession
from trimtab.workspace import Workspace


def start_from_champion(workspace: Workspace, settings: Settings) -> bool:
    """In `params.yaml`, so that the run can be reproduced. False if there is no champion."""
    name, draw = settings.registry.name, settings.tasks.draw + 1
    with open_store(workspace.state) as store:
        if (champion := Succession.read(store, name).champion) is None:
            return False
    params = parse_yaml(read_text(workspace.params), workspace.params.name, kind="rt")
    params["model"]["warm_start"] = start = uri_of(name, champion)
    params["tasks"] = params["tasks"] or {}
    params["tasks"]["draw"] = draw
    write_text(workspace.params, dump_yaml(params))
    print(f"Continuing from {start}, on draw {draw} of the training tasks.", file=sys.stderr)
    return True
