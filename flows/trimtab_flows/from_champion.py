"""`--from-champion`: sets up a run that teaches the champion what is new, if anything is.

Finding out may load the model, so it happens in a process of its own, which frees the GPU again.
"""

import os
import subprocess
import sys

from trimtab.errors import TransientError
from trimtab.progress import ProgressCallback
from trimtab.settings import check_settings, dump_yaml, load_settings, parse_yaml
from trimtab.stages.context import Context
from trimtab.utils.files import read_json, read_text, write_json, write_text
from trimtab.utils.processes import die_with
from trimtab.utils.runtime import import_quickly
from trimtab.workspace import Workspace
from trimtab_flows.failures import clear_failures, record_failure, stage_failure

_FINDING = "new_data.json"


def continue_from(workspace: Workspace, champion: str, last_version: str) -> tuple[bool, str]:
    """Sets up a run from the champion, if it has anything to learn.

    The change is written to `params.yaml`, so that the run can be reproduced.

    Args:
        workspace: A workspace whose last run has finished, and whose lock the caller holds.
        champion: The champion's `models:/NAME/VERSION`.
        last_version: The version that the last run gave.

    Returns:
        Whether there is anything to learn, and a message that says what, or why not.
    """
    clear_failures(workspace)
    command = [sys.executable, "-Pm", __name__, str(os.getpid()), champion, last_version]
    # In a session of its own, Ctrl-C reaches only this process, which then ends it.
    if subprocess.call(command, cwd=workspace.root, start_new_session=True):
        killed = TransientError("The search for new data was killed, perhaps for want of memory.")
        raise stage_failure(workspace) or killed
    finding = read_json(workspace.state / _FINDING)
    if not finding["has_work"]:
        return False, f"The champion, {champion}, has nothing to learn. {finding['text']}"
    write_text(workspace.params, _next_params(workspace, champion))
    draw = load_settings(workspace.params).tasks.draw
    return True, f"Continuing from {champion}, on draw {draw} of the tasks. {finding['text']}"


def _next_params(workspace: Workspace, champion: str) -> str:
    params = parse_yaml(read_text(workspace.params), workspace.params.name, kind="rt")
    params["model"]["warm_start"] = champion
    draw = load_settings(workspace.params).tasks.draw + 1
    for section, key, value in (("tasks", "draw", draw), ("continual", "enabled", True)):
        params[section] = params.get(section) or {}
        params[section][key] = value
    return dump_yaml(params)


def _main(parent: str, champion: str, last_version: str) -> None:
    die_with(int(parent))
    workspace = Workspace.current()
    with record_failure(workspace), ProgressCallback() as callback:
        last, name = load_settings(workspace.params), workspace.params.name
        settings = check_settings(parse_yaml(_next_params(workspace, champion), name), name)
        is_retry = last.is_continual and last.model.warm_start == champion
        context = Context("tasks", workspace, settings, callback)
        look = import_quickly("trimtab.stages.continual").look_for_new_data
        with context.build:
            has_work, text = look(context, last_version if is_retry else None)
        write_json(workspace.state / _FINDING, {"has_work": has_work, "text": text})


if __name__ == "__main__":
    _main(*sys.argv[1:])
