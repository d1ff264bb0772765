"""Finds out which stages are out of date, and why. It takes no lock, and runs no stage.

Outputs are compared through DVC, which remembers their hashes, so models are not read again.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dvc.dependency import ParamsDependency
from dvc.output import Output
from dvc.stage import Stage

from trimtab.errors import TrimtabError
from trimtab.stages.context import FINGERPRINT, Context, stage_names
from trimtab.stages.reruns import INTERRUPTED, pending_changes
from trimtab.stages.runner import was_interrupted
from trimtab.tracking.provenance import locked_stages
from trimtab_flows.dvc import open_stages


@dataclass(frozen=True)
class StageStatus:
    """Says how one stage stands."""

    state: str
    reasons: tuple[str, ...] = ()


UP_TO_DATE = StageStatus("up to date")


def stage_statuses(context: Context, running: str | None) -> dict[str, StageStatus]:
    """Returns the status of each stage of `dvc.yaml` in order, the user's own included.

    Args:
        context: Gives the workspace and its settings.
        running: The stage that is running now, whose outputs must not be read.
    """
    lock, found = locked_stages(context.workspace.root), dict[str, StageStatus]()
    with open_stages(context.workspace, holds_lock=False) as (repo, names):
        for stage, name in names.items():
            if name == running:
                found[name] = StageStatus("running")
            elif name != FINGERPRINT:
                unsettled = {
                    names[each]: each
                    for each in repo.index.graph.successors(stage)
                    if found.get(names[each], UP_TO_DATE) != UP_TO_DATE
                }
                found[name] = _status(stage, unsettled, replace(context, stage=name), lock)
    return found


def _status(
    stage: Stage, unsettled: Mapping[str, Stage], context: Context, lock: Mapping[str, Any]
) -> StageStatus:
    """`unsettled` holds the stages that feed this one and are not up to date themselves."""
    is_ours = context.stage in stage_names()
    interrupted = [INTERRUPTED] if is_ours and was_interrupted(context) else []
    if stage.path_in_repo == "dvc.yaml" and context.stage not in lock:
        return StageStatus("unfinished" if interrupted else "not run yet", tuple(interrupted))
    try:
        changes = pending_changes(context, lock) if is_ours and not stage.frozen else []
    except TrimtabError as error:  # For example, a file that the settings name is missing.
        changes = [str(error)]
    in_flux = [output for each in unsettled.values() for output in each.outs]
    changes += _input_changes(stage, in_flux, has_own_changes=bool(changes))
    if reasons := [*changes, *_output_changes(stage)]:
        return StageStatus("out of date", (*interrupted, *reasons))
    if unsettled and not stage.frozen:
        names = ", ".join(sorted(unsettled))
        return StageStatus("waiting", (f"it reruns if the outputs of {names} change",))
    return UP_TO_DATE


def _input_changes(stage: Stage, in_flux: list[Output], has_own_changes: bool) -> Iterator[str]:
    """Says what DVC sees. It does not read the inputs `in_flux`, which may be being written."""
    if stage.always_changed or stage.is_callback:
        yield "it runs every time"
    if stage.changed_stage():
        yield "its definition changed"
    for dep in [] if stage.frozen else stage.deps:
        if isinstance(dep, ParamsDependency):
            if not has_own_changes and (edited := dep.workspace_status().get(str(dep))):
                keys = ", ".join(edited) if isinstance(edited, Mapping) else "everything"
                yield f"{dep.def_path} changed in {keys}"
        elif dep.def_path.startswith(".trimtab/fingerprints"):
            continue  # The file is as old as the last run, and `pending_changes` looks behind it.
        elif any(each.fs.overlaps(each.fs_path, dep.fs_path) for each in in_flux):
            continue
        elif dep.workspace_status():
            yield f"{dep.def_path} {'changed' if dep.exists else 'is missing'}"


def _output_changes(stage: Stage) -> Iterator[str]:
    if missing := [output.def_path for output in stage.outs if not output.exists]:
        yield f"it lacks {', '.join(missing)}"
    for output in stage.outs:
        if output.exists and output.workspace_status():
            yield f"its output {output.def_path} was edited"
