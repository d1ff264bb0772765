"""`trimtab check-env`."""

from collections.abc import Iterable
from itertools import zip_longest
from pathlib import Path

from rich.console import Console

from trimtab.build import Builder
from trimtab.callbacks import MessageList
from trimtab.envs.agent import AgentSettings
from trimtab.envs.checker import Check, Checker
from trimtab.episodes import episodes_of
from trimtab.errors import DataError, SettingsError, naming_part
from trimtab.rollout.scheduler import Rollouts
from trimtab.settings import Settings, check_settings, load_settings, parse_yaml
from trimtab.stages.context import Context
from trimtab.transcripts import trained_text
from trimtab.utils.files import read_text
from trimtab.utils.settings import choose_part
from trimtab.workspace import Workspace

_SPARE_EPISODES = 8


def main(
    name: str | None, tasks: int, show: int | None, model: str | None, part: str | None = None
) -> None:
    for flag, count in (("--tasks", tasks), ("--show", show)):
        if count is not None and count < 1:
            raise SettingsError(f"{flag} should be at least 1.")
    workspace = Workspace(Path.cwd()) if name else Workspace.current()
    settings = _settings_for(name, workspace)
    parts = settings.parts
    names = [choose_part(parts, part, "--part")] if part else [*parts]
    if model and not any(isinstance(parts[each].env, AgentSettings) for each in names):
        raise SettingsError("--model is for an agent. An environment is checked without a model.")
    mixture = Context("tasks", workspace, settings).build if settings.is_mixture else None
    for each in names:
        if each:
            print(f"Part {each} ({parts[each].env.name})")
        with naming_part(each):
            _check(workspace, parts[each], mixture, tasks, show, model)


def _check(
    workspace: Workspace,
    settings: Settings,
    mixture: Builder | None,
    tasks: int,
    show: int | None,
    model: str | None,
) -> None:
    """Checks one environment or agent, which may be a part of `mixture`."""
    is_agent = isinstance(settings.env, AgentSettings)
    # The checks report errors themselves. Judges are left out because they cost money.
    limits = settings.rollout.model_copy(update={"max_error_share": 1.0})
    free = {name: reward for name, reward in settings.rewards.items() if not reward.judge}
    has_judge = free != settings.rewards
    settings = settings.model_copy(update={"rollout": limits, "rewards": free})
    with Context("tasks", workspace, settings).build as build:
        rollouts = Rollouts(build.make_env, settings.prompt, limits, settings.workers, free)
        checker = Checker(build.make_env, rollouts, settings.tasks, settings.workers, tasks)
        if is_agent:
            _report(checker.run(steps=False), "The tasks have a problem")
            _check_agent(build, model, tasks, show or 0, has_judge)
        else:
            _report(checker.run(), f"{settings.env.name} breaks the contract")
        if show and (settings.cloning.logs or not is_agent):
            _show_trained_text(build, mixture, show)


def _report(checks: Iterable[Check], problem: str) -> None:
    failed = []
    for check in checks:
        status = "FAILED" if not check.passed else "warn" if check.is_warning else "ok"
        print(f"{status:7}{check.name.replace('_', ' ')}: {check.note}")
        failed += [] if check.passed else [check.name.replace("_", " ")]
    if failed:
        raise DataError(f"{problem}: {', '.join(failed)}.")


def _check_agent(build: Builder, model: str | None, tasks: int, show: int, has_judge: bool) -> None:
    """Runs the agent on a real model, since only that shows its lengths and its contrast."""
    from trimtab.dry_run import DryRun
    from trimtab.harness.checker import check_episodes
    from trimtab.rollout.actors import local_actor

    settings, source = build.settings, build.episode_source()
    source.load_code()
    policy = build.policy(model) if model else build.initial_policy()
    actor = local_actor(policy, settings.rollout, settings.rollout.temperature)
    thresholds = settings.validate_rollouts
    groups = source.rollout(actor, DryRun(build, tasks).tasks, thresholds.group_size, settings.seed)
    for episode in episodes_of(groups)[:show]:
        print(f"{trained_text(policy.chat_tokenizer, episode, Console().is_terminal)}\n")
    if has_judge:
        print("The judges were not asked, so contrast counts only the other rewards.")
    is_taught = settings.cloning.source in ("logs", "teacher") and not model
    needs_contrast = not (is_taught or has_judge)
    checks = check_episodes(groups, settings.rollout, thresholds.max_truncated, needs_contrast)
    _report(checks, "The agent is not ready to train")


def _show_trained_text(build: Builder, mixture: Builder | None, count: int) -> None:
    from trimtab.dry_run import DryRun  # It imports PyTorch, which the checks do not need.

    # A few more, since `collect` may reject some of an expert's episodes.
    dry_run = DryRun(build, count + _SPARE_EPISODES, mixture)
    if demonstrations := dry_run.demonstrations(notes := MessageList()):
        episodes, lines = demonstrations.kept, demonstrations.lines
        source = build.settings.collect.source
        print(f"\nThe first demonstrations from collect.source: {source}.{notes}")
    else:
        episodes, lines = dry_run.scripted_episodes(), []
        print("\nThe prompts are those of training. Random replies stand in for the model's.")
    for episode, line in zip_longest(episodes[:count], lines[:count]):
        print(f"\n{trained_text(dry_run.chat_tokenizer, episode, Console().is_terminal, line)}")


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
