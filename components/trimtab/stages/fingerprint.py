"""Checks the settings before DVC deletes any output, and writes what each stage depends on."""

from dataclasses import replace
from typing import Any

from trimtab.datasets.tasks import load_tasks
from trimtab.envs.contract import temporary_env
from trimtab.errors import SettingsError
from trimtab.inference.vllm.process import server_command
from trimtab.registry.sources import locate_model
from trimtab.rollout.env_runner import EnvRunnerFactory
from trimtab.settings import parse_yaml
from trimtab.stages.context import Context, sections_of, stage_names
from trimtab.utils import plugins
from trimtab.utils.files import write_json


def run(context: Context) -> None:
    workspace, model, sampler = context.workspace, context.settings.model, context.settings.sampler
    check_that_dvc_can_read(context)
    for key, name in model.sources.items():
        locate_model(name, workspace.state, model.revision if key == "name" else None)
    fingerprints = check_data(context)
    if sampler.starts_servers:
        server_command(sampler)
    for stage, fingerprint in fingerprints.items():
        write_json(workspace.state / "fingerprints" / f"{stage}.json", fingerprint)


def check_data(context: Context) -> dict[str, dict[str, Any]]:
    """Reads all the user's code and files, and gives each stage's fingerprint."""
    with temporary_env(context.build.make_env) as env:
        next(iter(load_tasks(env)), None)
    for reference in context.settings.rl.code():
        plugins.load(reference)
    fingerprints = {stage: replace(context, stage=stage).fingerprint for stage in stage_names()}
    EnvRunnerFactory(context.build.make_env, context.settings.rewards).prepare()
    context.build.episode_source()
    return fingerprints


def check_that_dvc_can_read(context: Context) -> None:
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
