"""`trimtab check-env`."""

from pathlib import Path

from rich.console import Console

from trimtab.build import Builder
from trimtab.envs.checker import Checker
from trimtab.errors import DataError, SettingsError
from trimtab.rollout.scheduler import Rollouts
from trimtab.settings import Settings, check_settings, load_settings, parse_yaml
from trimtab.stages.context import Context
from trimtab.transcripts import trained_text
from trimtab.utils.files import read_text
from trimtab.workspace import Workspace

_SPARE_EPISODES = 8


def main(name: str | None, tasks: int, show: int | None) -> None:
    for flag, count in (("--tasks", tasks), ("--show", show)):
        if count is not None and count < 1:
            raise SettingsError(f"{flag} should be at least 1.")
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
    if show:
        _show_trained_text(settings, workspace, show)


def _show_trained_text(settings: Settings, workspace: Workspace, count: int) -> None:
    from trimtab.dry_run import DryRun  # It imports PyTorch, which the checks do not need.

    free = {name: reward for name, reward in settings.rewards.items() if not reward.judge}
    with Builder(settings.model_copy(update={"rewards": free}), workspace.state) as build:
        # A few more, since `collect` may reject some of an expert's episodes.
        dry_run = DryRun(build, count + _SPARE_EPISODES)
        if demonstrations := dry_run.demonstrations():
            episodes = demonstrations.kept
            print(f"\nThe first demonstrations from collect.source: {settings.collect.source}.")
        else:
            episodes = dry_run.scripted_episodes()
            print("\nThe prompts are those of training. Random replies stand in for the model's.")
        for episode in episodes[:count]:
            print(f"\n{trained_text(dry_run.chat_tokenizer, episode, Console().is_terminal)}")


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
