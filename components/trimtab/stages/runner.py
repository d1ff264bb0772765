"""Runs one stage, alone in its workspace."""

from contextlib import ExitStack

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.errors import DataError, SettingsError
from trimtab.settings import load_settings
from trimtab.stages.context import (
    FINGERPRINT,
    Context,
    forget_finished_attempts,
    inputs_of,
    stage_names,
)
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks
from trimtab.utils.locks import hold_lock
from trimtab.utils.runtime import import_quickly
from trimtab.utils.settings import suggest
from trimtab.workspace import Workspace


def run_stage(
    name: str, workspace: Workspace, callback: Callback = NO_CALLBACK, ranks: Ranks = SINGLE_PROCESS
) -> None:
    if name not in (FINGERPRINT, *stage_names()):
        raise SettingsError(f"There is no stage '{name}'. {suggest(name, stage_names())}")
    context = Context(name, workspace, load_settings(workspace.params), callback, ranks)
    with ExitStack() as held, context.build:
        ranks.run_on_rank0(lambda: _take_workspace(context, held))
        import_quickly(f"trimtab.stages.{name}").run(context)


def _take_workspace(context: Context, held: ExitStack) -> None:
    held.enter_context(hold_lock(context.workspace.state / "stage.lock", "This workspace"))
    for path in inputs_of(context.stage):
        if not (context.workspace.root / path).exists():
            raise DataError(
                f"{context.stage} needs {path}. Run the stages before it: `trimtab run`."
            )
    forget_finished_attempts(context)
