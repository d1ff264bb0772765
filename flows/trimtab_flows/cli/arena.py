"""`trimtab arena`."""

from pathlib import Path
from typing import Any

from trimtab.arena.plan import Plan, RunMatrix, read_plan
from trimtab.errors import SettingsError
from trimtab.settings import check_section, load_settings, parse_yaml
from trimtab.stages.context import FINGERPRINT
from trimtab.utils.files import read_text
from trimtab.utils.processes import interrupt_on_signals
from trimtab.workspace import Workspace
from trimtab_flows import dvc
from trimtab_flows.locking import lock_workspace
from trimtab_flows.prefect_server import prefect_api


def main(source: str | None, jobs: int, **flags: Any) -> None:
    if jobs < 1:
        raise SettingsError(f"--jobs should be 1 or more, but is {jobs}.")
    workspace = Workspace.current()
    load_settings(workspace.params)
    given = _with_flags(read_plan(source) if source else {}, flags)
    plan = check_section(Plan, given, source or "the arena")
    matrix = RunMatrix(plan, parse_yaml(read_text(workspace.params), workspace.params.name))
    matrix.check()
    interrupt_on_signals()
    with lock_workspace(workspace):
        first, stages = dvc.split_stages(workspace)
        for stage in (*first, FINGERPRINT):
            dvc.reproduce(workspace, stage)
        with prefect_api(workspace):
            # Prefect reads its address when it is imported.
            from trimtab_flows.arena import run_arena

            name = Path(source).stem if source else "latest"
            run_arena(workspace, name, matrix, stages[: stages.index("rl")], jobs)


def _with_flags(given: dict[str, Any], flags: dict[str, Any]) -> dict[str, Any]:
    """A flag takes the place of the file's key."""
    for name in ("methods", "seeds"):
        if flags[name] is not None:
            given[name] = parse_yaml(f"[{flags[name]}]", f"--{name}")
    if flags["baseline"] is not None:
        given["baseline"] = flags["baseline"]
    for name in ("env_steps", "iterations"):
        if flags[name] is not None:
            given["budget"] = {name: flags[name]}
    for name, form in (("set", "{}"), ("vary", "[{}]")):
        for change in flags[name]:
            key, equals, value = change.partition("=")
            if not equals:
                raise SettingsError(f"--{name} takes KEY=VALUE, not '{change}'.")
            if isinstance(earlier := given.get(name) or {}, dict):
                given[name] = earlier | {key: parse_yaml(form.format(value), f"--{name} {key}")}
    return given
