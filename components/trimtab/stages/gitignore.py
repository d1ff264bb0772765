"""Keeps what Trimtab writes into a workspace out of `git status`."""

from trimtab.stages.context import outputs_of, stage_names
from trimtab.utils.files import report_full_disk
from trimtab.workspace import Workspace

_HEADING = "# What Trimtab writes. DVC versions the stages' outputs, through dvc.lock."
# The last two are what `atomic_write` and `remove` leave behind when they are killed.
_OTHER_PATTERNS = (
    *("/.trimtab/", "/reports/arena/", "/dvc_plots/", "__pycache__/", ".env"),
    *(".*.partial", ".*.removed"),
)


def ignore_outputs(workspace: Workspace) -> bool:
    """Adds Trimtab's files to `.gitignore`, and returns whether that changed it.

    DVC would ignore an output only once its stage has succeeded, and with one more `.gitignore`
    in each folder. The outputs are named one by one, since users keep files beside them. A file
    that has the heading is left alone, so a line that the user deletes stays deleted.
    """
    path = workspace.root / ".gitignore"
    present = path.read_bytes().splitlines() if path.exists() else []
    if _HEADING.encode() in present:
        return False
    outputs = (f"/{output}" for stage in stage_names() for output in outputs_of(stage))
    missing = [line for line in (*_OTHER_PATTERNS, *outputs) if line.encode() not in present]
    with report_full_disk(path), path.open("a", encoding="utf-8") as file:
        file.write("\n" * bool(present) + "\n".join([_HEADING, *missing, ""]))
    return True
