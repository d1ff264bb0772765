"""`trimtab check-env`."""

from pathlib import Path

from trimtab.envs.checker import Checker
from trimtab.errors import DataError, SettingsError
from trimtab.rollout.scheduler import Rollouts
from trimtab.settings import Settings, check_settings, load_settings, parse_yaml
from trimtab.stages.context import Context
from trimtab.utils.files import read_text
from trimtab.workspace import Workspace


def main(name: str | None, tasks: int) -> None:
    if tasks < 1:
        raise SettingsError("--tasks should be at least 1.")
    workspace = Workspace(Path.cwd()) if name else Workspace.current()
    settings = _settings_for(name, workspace)
    make_env = Context("tasks", workspace, settings).build.make_env
    # The checks report errors themselves. Judges are left out because they cost money.
    limits = settings.rollout.model_copy(update={"max_error_share": 1.0})
    rollouts = Rollouts(make_env, settings.prompt, limits, settings.workers, settings.rewards)
    failed = []
    for check in Checker(make_env, rollouts, settings.tasks, settings.workers, tasks).run():
        print(f"{'ok' if check.passed else 'FAILED':7}{check.name.replace('_', ' ')}: {check.note}")
        failed += [] if check.passed else [check.name.replace("_", " ")]
    if failed:
        raise DataError(f"{settings.env.name} breaks the contract: {', '.join(failed)}.")


def _settings_for(name: str | None, workspace: Workspace) -> Settings:
    """Returns the workspace's settings, unless another environment is named."""
    if name and workspace.params.is_file():
        params = parse_yaml(read_text(workspace.params), "params.yaml")
        match params:
            case {"env": {"name": own}} if own == name:
                name = None
    if name is None:
        return load_settings(workspace.params)
    return check_settings({"model": {"name": "scratch"}, "env": {"name": name}}, name)
