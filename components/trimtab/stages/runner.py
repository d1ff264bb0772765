"""Runs one stage, alone in its workspace."""

from contextlib import ExitStack

from trimtab.errors import DataError, SettingsError
from trimtab.imports import import_quickly
from trimtab.locks import hold_lock
from trimtab.ranks import ALONE, Ranks
from trimtab.reporting import SILENT, Reporter
from trimtab.section import suggest
from trimtab.settings import load_settings
from trimtab.stages.attempts import forget_finished_attempts
from trimtab.stages.context import Context
from trimtab.stages.graph import FINGERPRINT, inputs_of, stage_names
from trimtab.workspace import Workspace


def run_stage(
    name: str, workspace: Workspace, reporter: Reporter = SILENT, ranks: Ranks = ALONE
) -> None:
    if name not in (FINGERPRINT, *stage_names()):
        raise SettingsError(f"There is no stage '{name}'. {suggest(name, stage_names())}")
    context = Context(name, workspace, load_settings(workspace.params), reporter, ranks)
    with ExitStack() as held:
        ranks.lead(lambda: _take_workspace(context, held))
        import_quickly(f"trimtab.stages.{name}").run(context)


def _take_workspace(context: Context, held: ExitStack) -> None:
    held.enter_context(hold_lock(context.workspace.state / "stage.lock", "This workspace"))
    for path in inputs_of(context.stage):
        if not (context.workspace.root / path).exists():
            raise DataError(
                f"{context.stage} needs {path}. Run the stages before it: `trimtab run`."
            )
    forget_finished_attempts(context)
