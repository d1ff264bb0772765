"""Runs one stage under the workspace's lock, says why it reruns, and records what it made."""

from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from trimtab.callbacks import NO_CALLBACK, Callback, CallbackList
from trimtab.errors import DataError, SettingsError
from trimtab.progress_file import ProgressFile
from trimtab.settings import load_settings
from trimtab.stages.context import (
    FINGERPRINT,
    Attempt,
    Context,
    inputs_of,
    outputs_of,
    producer_of,
    stage_names,
)
from trimtab.stages.extension import extend_earlier_run, retire_finished_runs
from trimtab.stages.reruns import (
    StageRecord,
    explain_rerun,
    explain_unused_checkpoints,
    last_record,
)
from trimtab.stages.versions import VERSIONS, store_version, take_upgrade_notice
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks
from trimtab.utils.files import remove, write_text
from trimtab.utils.locks import hold_lock
from trimtab.utils.runtime import import_quickly
from trimtab.utils.settings import suggest
from trimtab.workspace import Workspace


def run_stage(
    name: str, workspace: Workspace, callback: Callback = NO_CALLBACK, ranks: Ranks = SINGLE_PROCESS
) -> None:
    """Runs a stage of the pipeline. DVC, or the user, has decided that it is out of date.

    Args:
        name: One of the seven stages, or `fingerprint`.
        workspace: The workspace, whose `params.yaml` gives the settings.
        callback: Receives progress and messages.
        ranks: The processes of the job. Each of them must make this call.
    """
    if name not in (FINGERPRINT, *stage_names()):
        raise SettingsError(f"There is no stage '{name}'. {suggest(name, stage_names())}")
    progress = ProgressFile(workspace.state, name)
    callback = CallbackList(callback, progress)
    context = Context(name, workspace, load_settings(workspace.params), callback, ranks)
    with ExitStack() as locks, context.build:
        ranks.run_on_rank0(lambda: _lock_workspace(context, locks))
        if name == FINGERPRINT:
            import_quickly("trimtab.stages.fingerprint").run(context)
        else:
            if ranks.is_main_process:
                locks.enter_context(progress)
            last, now = ranks.run_on_rank0(lambda: (last_record(context), StageRecord.of(context)))
            _run(context, last, now)


def run_if_stale(context: Context) -> bool:
    """Runs a stage without DVC, unless its outputs are up to date. Returns whether it ran.

    Outputs are up to date if they were made from the present settings, user's files and inputs,
    and have not been edited or deleted since. They may have been made by the pipeline.
    """
    progress = ProgressFile(context.workspace.state, context.stage)
    context = replace(context, callback=CallbackList(context.callback, progress))
    with ExitStack() as locks, context.build:
        # A pipeline run holds this lock between its stages too.
        locks.enter_context(hold_lock(context.workspace.state / "run.lock", "This workspace"))
        _lock_workspace(context, locks)
        last, now = last_record(context), StageRecord.of(context)
        is_stale = not (last and last.is_same_work(now) and last == last.with_outputs(context))
        if is_stale:
            locks.enter_context(progress)
            _run(context, last, now)
        output = context.workspace.root / outputs_of(context.stage)[0]
        how_to_redo = f"delete {output} and call trimtab.train again"
        if notice := take_upgrade_notice(context.workspace, context.stage, how_to_redo):
            context.callback.on_message(notice)
        return is_stale


def was_interrupted(context: Context) -> bool:
    """Returns whether the stage's last run began and did not finish."""
    return _running_marker(context).exists()


def protect_users_files(context: Context, stages: list[str]) -> None:
    """Raises if a stage would replace one of the run's own inputs, or files that it did not make.

    Without DVC there is no cache from which they could be restored.
    """
    readers = (replace(context, stage=stage) for stage in stage_names())
    inputs = [path.expanduser().resolve() for reader in readers for path in reader.data_files]
    for stage in stages:
        _check_outputs(replace(context, stage=stage), inputs)


def _check_outputs(context: Context, inputs: list[Path]) -> None:
    has_run = (
        last_record(context)
        or _running_marker(context).exists()
        or Attempt.all(context.workspace, context.stage)
    )
    for name in outputs_of(context.stage):
        output = (context.workspace.root / name).resolve()
        if any(path.is_relative_to(output) for path in inputs):
            problem = "the settings read from it"
        elif not has_run and (output.is_file() or any(output.glob("*"))):
            problem = "it has no record of making it"
        else:
            continue
        raise SettingsError(
            f"The {context.stage} stage would replace {output}, but {problem}. "
            "Choose another output_dir, or move it away."
        )


def _lock_workspace(context: Context, locks: ExitStack) -> None:
    locks.enter_context(hold_lock(context.workspace.state / "stage.lock", "This workspace"))
    for path in inputs_of(context.stage):
        if not (context.workspace.root / path).exists():
            raise DataError(
                f"{context.stage} needs {path}. Run the stages before it: `trimtab run`."
            )


def _run(context: Context, last: StageRecord | None, now: StageRecord) -> None:
    version = context.ranks.run_on_rank0(lambda: _start(context, last, now))
    load = import_quickly if context.in_pipeline else import_module
    load(f"trimtab.stages.{context.stage}").run(context)
    if context.ranks.is_main_process:
        store_version(context.workspace, context.stage, version)
        now.with_outputs(context).write(context)
        remove(_running_marker(context))


def _start(context: Context, last: StageRecord | None, now: StageRecord) -> int:
    """Explains the run and frees old checkpoints. Returns the stage version of its outputs."""
    _remove_checkpoints_of_inputs(context)
    version, attempt = VERSIONS[context.stage].number, Attempt.find(context)
    is_unfinished = was_interrupted(context) or bool(attempt and not attempt.finished)
    if why := explain_rerun(context, last, now, is_unfinished):
        context.callback.on_message(why)
    if attempt and attempt.retired:  # The user is redoing the stage, as with `dvc repro --force`.
        remove(attempt.folder)
        attempt = None
    elif not attempt and context.stage == "rl":
        attempt = extend_earlier_run(context, last)
    if attempt and attempt.version < version and last and last.is_same_work(now):
        # The user is redoing the stage to get a fix, which resuming would defeat.
        context.callback.on_message(
            f"Not resuming from {attempt.folder}: version {attempt.version} of the stage made it."
        )
        remove(attempt.folder)
    elif attempt:
        version = attempt.version
    else:
        for why in explain_unused_checkpoints(context):
            context.callback.on_message(why)
    write_text(_running_marker(context), "")
    return version


def _running_marker(context: Context) -> Path:
    return context.workspace.stage_records / f"{context.stage}.running"


def _remove_checkpoints_of_inputs(context: Context) -> None:
    """Deletes the finished checkpoints of the stages whose outputs this one reads."""
    if not context.in_pipeline and (context.workspace.root / "dvc.yaml").exists():
        return  # DVC will rerun those stages, and they then resume from their last checkpoint.
    for stage in set(map(producer_of, inputs_of(context.stage))):
        if stage == "rl":
            retire_finished_runs(context)
            continue
        for attempt in Attempt.all(context.workspace, stage):
            if attempt.finished:
                remove(attempt.folder)
