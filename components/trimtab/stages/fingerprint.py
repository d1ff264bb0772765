"""Checks the settings before DVC deletes any output, and writes each stage's fingerprint."""

from dataclasses import replace
from itertools import islice
from typing import Any

from trimtab.datasets.tasks import load_tasks
from trimtab.errors import SettingsError
from trimtab.inference.vllm.process import server_command
from trimtab.registry.sources import locate_model
from trimtab.settings import parse_yaml
from trimtab.stages.context import Context, sections_of, stage_names
from trimtab.stages.gitignore import ignore_outputs
from trimtab.stages.reruns import last_record
from trimtab.stages.versions import take_upgrade_notice
from trimtab.tracking.provenance import locked_stages
from trimtab.utils import plugins
from trimtab.utils.files import read_json, write_json
from trimtab.utils.hashing import digest


def run(context: Context) -> None:
    workspace, model, sampler = context.workspace, context.settings.model, context.settings.sampler
    check_that_dvc_can_read(context)
    for key, name in model.sources.items():
        locate_model(name, workspace.state, model.revision if key == "name" else None)
    fingerprints = check_data(context)
    _check_model(context, fingerprints)
    if sampler.starts_servers:
        server_command(sampler)
    if (workspace.root / ".git").exists() and ignore_outputs(workspace):
        context.callback.on_message("Added the files that Trimtab writes to .gitignore.")
    lock = locked_stages(workspace.root)
    for stage, fingerprint in fingerprints.items():
        _keep_record(replace(context, stage=stage), lock)
        write_json(workspace.fingerprint(stage), fingerprint)


def _check_model(context: Context, fingerprints: dict[str, dict[str, Any]]) -> None:
    """Checks that the model takes pictures and `lora.targets`, if the run needs that.

    It does so only after a change, since importing PyTorch takes seconds.
    """
    settings, stages = context.settings, ("sft", "rl")
    paths = {stage: context.workspace.fingerprint(stage) for stage in stages}
    if all(path.exists() and read_json(path) == fingerprints[s] for s, path in paths.items()):
        return
    context.build.check_initial_model()
    if any(lora and lora.targets for lora in (settings.sft.lora, settings.rl.lora)):
        from trimtab.stages.model_shapes import ModelShapes

        shapes = ModelShapes(context.build)
        shapes.of("sft")
        shapes.of("rl")


def _keep_record(context: Context, lock: dict[str, Any]) -> None:
    """Saves what a finished stage was made from, before its old fingerprint is overwritten."""
    if context.stage not in lock or not (record := last_record(context, lock)):
        return
    record.write(context)
    if record.fingerprint == digest(context.fingerprint) and all(
        (context.workspace.root / path).exists() for path in record.outputs
    ):
        redo = f"run `dvc repro --force --single-item {context.stage}` and then `trimtab run`"
        if notice := take_upgrade_notice(context.workspace, context.stage, redo):
            context.callback.on_message(notice)


def check_data(context: Context) -> dict[str, dict[str, Any]]:
    """Loads the user's code and files to check them, and returns each stage's fingerprint."""
    context.build.tasks_of_parts(lambda _, env, __: islice(load_tasks(env), 1))
    for reference in context.settings.rl.code():
        plugins.load(reference)
    fingerprints = {stage: replace(context, stage=stage).fingerprint for stage in stage_names()}
    context.build.episode_source().load_code()
    return fingerprints


def check_that_dvc_can_read(context: Context) -> None:
    """Raises unless `params.yaml` is UTF-8 and has every section that DVC tracks."""
    try:
        given = parse_yaml(context.workspace.params.read_text(encoding="utf-8"), "params.yaml")
    except UnicodeDecodeError as error:
        raise SettingsError("DVC reads params.yaml only as UTF-8. Save it so.") from error
    tracked = dict.fromkeys(section for stage in stage_names() for section in sections_of(stage))
    if missing := [section for section in tracked if section not in given]:
        lines = ", ".join("`seed: 0`" if name == "seed" else f"`{name}: {{}}`" for name in missing)
        raise SettingsError(
            f"params.yaml lacks a section that DVC tracks. To take the defaults, add {lines}."
        )
