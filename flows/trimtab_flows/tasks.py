"""The pipeline's steps as Prefect tasks, for Trimtab's flows and for your own.

    @flow
    def warm_start(root):
        task_lists = tasks(root)
        demos = collect(root, task_lists)
        return sft(root, demos, validate_demos(root, demos))

Every task takes the workspace's folder, and then any results of earlier tasks. Those results only
tell Prefect what the task depends on: the files that a stage reads are set in `dvc.yaml`.

A stage's task runs it through DVC if it is out of date, and returns the absolute path of each
output by its path in the workspace, as in `outputs["models/sft"]`. It raises a `TrimtabError` if an
earlier stage is out of date, or if another process holds the workspace lock.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from prefect import State, Task
from prefect.artifacts import create_markdown_artifact
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import TaskRun
from prefect.logging.handlers import APILogHandler
from prefect.states import Completed

from trimtab.callbacks import Callback, CallbackList
from trimtab.errors import DataError, SettingsError, TransientError
from trimtab.progress import ProgressCallback
from trimtab.progress_file import ProgressFile
from trimtab.registry.lineage import publish
from trimtab.registry.promotion import Decision
from trimtab.registry.pruning import prune_folders, prune_versions
from trimtab.settings import Settings, check_section, load_settings, parse_yaml
from trimtab.stages.context import FINGERPRINT, Context, stage_names
from trimtab.tracking.settings import TrackingSettings
from trimtab.tracking.store import open_store
from trimtab.utils.files import read_json, read_text
from trimtab.utils.runtime import import_quickly
from trimtab.utils.settings import suggest
from trimtab.workspace import Workspace
from trimtab_flows import dvc
from trimtab_flows.locking import holds_lock, lock_workspace
from trimtab_flows.stage_output import relay
from trimtab_flows.status import describe_version, has_verdict, is_champion

__all__ = [
    "collect",
    "dvc_stage",
    "evaluate",
    "gate",
    "prune",
    "push",
    "register",
    "rl",
    "sft",
    "tasks",
    "validate_demos",
    "validate_rollouts",
]

Outputs = dict[str, Path]

_P = ParamSpec("_P")
_R = TypeVar("_R")
_RETRY_DELAYS: list[float] = [2, 20]
_SECONDS_BETWEEN_PROGRESS_LOGS = 15

_working_directory_lock = threading.RLock()

# Prefect's run logger would also print to the terminal, which has shown these lines already.
_logger = logging.getLogger(__name__)
_logger.addHandler(APILogHandler())
_logger.setLevel(logging.INFO)
_logger.propagate = False


class _NamedStateTask(Task[_P, _R]):
    """A task whose function may name its final state, as in `Completed(name=..., data=...)`.

    A direct call of a plain task would return that state, where `.submit()` gives its data.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = super().__call__(*args, **kwargs)
        if isinstance(result, State) and not kwargs.get("return_state"):
            return cast(Any, result.data).result
        return result

    def with_options(self, **options: Any) -> Task[_P, _R]:
        copy = super().with_options(**options)
        copy.__class__ = type(self)  # Prefect makes a plain task.
        return copy


def _task(function: Callable[_P, State[_R]], run_name: str | None = None) -> Task[_P, _R]:
    return _NamedStateTask(
        cast(Callable[_P, _R], function),
        task_run_name=run_name or function.__name__,
        cache_policy=NO_CACHE,  # DVC decides what is up to date.
        retries=len(_RETRY_DELAYS),
        retry_delay_seconds=_RETRY_DELAYS,
        retry_condition_fn=_should_retry,
    )


def _should_retry(_task: Any, run: TaskRun, state: State[Any]) -> bool:
    """Retries only transient errors. A failed validation or a bad setting would fail again."""
    error = state.data
    if not isinstance(error, TransientError):
        return False
    if run.run_count <= len(_RETRY_DELAYS):
        sys.stderr.write(f"{error} Trying again.\n")
    return True


@_task
def tasks(root: Path | str, *upstream: object) -> State[Outputs]:
    """Draws the training, validation and test tasks."""
    return _run_stage(root, "tasks")


@_task
def collect(root: Path | str, *upstream: object) -> State[Outputs]:
    """Collects the demonstrations for SFT."""
    return _run_stage(root, "collect")


@_task
def validate_demos(root: Path | str, *upstream: object) -> State[Outputs]:
    """Checks the demonstrations with Great Expectations."""
    return _run_stage(root, "validate_demos")


@_task
def sft(root: Path | str, *upstream: object) -> State[Outputs]:
    """Fine-tunes the base model on the demonstrations."""
    return _run_stage(root, "sft")


@_task
def validate_rollouts(root: Path | str, *upstream: object) -> State[Outputs]:
    """Checks that the SFT model's rollouts give RL something to learn from."""
    return _run_stage(root, "validate_rollouts")


@_task
def rl(root: Path | str, *upstream: object) -> State[Outputs]:
    """Trains the SFT model with reinforcement learning."""
    return _run_stage(root, "rl")


@_task
def evaluate(root: Path | str, *upstream: object) -> State[Outputs]:
    """Evaluates the base, SFT and RL models, and creates the artifact `trimtab-evaluation`."""
    return _run_stage(root, "evaluate")


@partial(_task, run_name="{name}")
def dvc_stage(root: Path | str, name: str, *upstream: object) -> State[Outputs]:
    """Runs the stage of the workspace's `dvc.yaml` that is called `name`, such as one you added."""
    return _run_stage(root, name)


@_task
def push(root: Path | str, *upstream: object) -> State[Path]:
    """Sends the outputs in `dvc.lock` to the default DVC remote, and returns that file's path."""
    with _step(root, "push") as step:
        lock_file = step.workspace.root / "dvc.lock"
        if not dvc.needs_push(step.workspace):
            step.callback.on_message("There is no default DVC remote, or it is up to date.")
            return Completed(name="UpToDate", data=lock_file)
        step.callback.on_message(f"Sent {dvc.push(step.workspace)} files to the DVC remote.")
        return Completed(data=lock_file)


@_task
def register(root: Path | str, *upstream: object, settings: Settings | None = None) -> State[str]:
    """Registers `models/rl` in MLflow as `challenger`, and returns the version's number.

    A model that is registered already keeps its number. `settings` defaults to `params.yaml`.
    """
    with _step(root, "register") as step:
        step.require_up_to_date(stage_names(), "register")
        with step.in_workspace(settings) as settings:
            return Completed(data=publish(step.workspace, settings))


@_task
def gate(
    root: Path | str, version: str, *upstream: object, settings: Settings | None = None
) -> State[Decision]:
    """Compares a registered version with the champion, and promotes it if it passes the gate.

    The result's `promoted` says whether the version is champion, and its `str` says why. A version
    that has a verdict is not judged again, so a nightly flow cannot undo a rollback. `settings`
    defaults to `params.yaml`.
    """
    with _step(root, "gate") as step, step.in_workspace(settings) as settings:
        workspace, name, version = step.workspace, settings.registry.name, str(version)
        if has_verdict(workspace, name, version):
            summary = f"Version {version} was judged: {describe_version(workspace, name, version)}."
            step.callback.on_message(summary)
            earlier = Decision(is_champion(workspace, name, version), summary)
            return Completed(name="UpToDate", message=summary, data=earlier)
        run_gate = import_quickly("trimtab.registry.gate").run_gate
        with open_store(workspace.state) as store:
            context = Context("evaluate", workspace, settings, step.callback)
            decision = run_gate(context, store, version, unattended=True)
        step.callback.on_message(str(decision))
    create_markdown_artifact(str(decision).replace("\n", "\n\n", 1), key="trimtab-gate")
    state_name = "Promoted" if decision.promoted else "Refused"
    return Completed(name=state_name, message=str(decision), data=decision)


@_task
def prune(
    root: Path | str, *upstream: object, settings: Settings | None = None
) -> State[list[str]]:
    """Deletes what `retention` does not keep, and returns the numbers of the deleted versions.

    `settings` defaults to `params.yaml`.
    """
    with _step(root) as step, step.in_workspace(settings) as settings:
        with open_store(step.workspace.state) as store:
            pruned = prune_versions(store, settings, partial(dvc.uncache, step.workspace))
        prune_folders(step.workspace, settings.retention)
        if pruned:
            step.callback.on_message(f"Pruned the refused versions {', '.join(pruned)}.")
        return Completed(data=pruned)


class _PrefectLog(Callback):
    """Sends messages, and now and then the progress, to the logs of the current task run."""

    def __init__(self) -> None:
        self._last_progress = time.monotonic()

    def on_message(self, text: str) -> None:
        if text.strip():
            _logger.info(text)

    def on_progress(self, label: str, done: int, total: int, note: str = "") -> None:
        now = time.monotonic()
        if done == total or now - self._last_progress > _SECONDS_BETWEEN_PROGRESS_LOGS:
            self._last_progress = now
            self.on_message(f"{label} {done}/{total} {note}".rstrip())


@dataclass(frozen=True)
class _Step:
    """What a task works with while it holds the workspace lock."""

    workspace: Workspace
    terminal: Callback
    callback: Callback
    """Reports to both the terminal and Prefect's logs."""
    is_standalone: bool
    """False in Trimtab's own flows, which refresh the fingerprints and keep the stages in order."""

    def reproduce(self, stage: str) -> bool:
        # What the user's code prints may quote an episode.
        other_output = self.callback if _allows_episode_text(self.workspace) else self.terminal
        on_line = partial(relay, events=self.callback, other_output=other_output)
        return dvc.reproduce(self.workspace, stage, on_line)

    def require_up_to_date(self, stages: list[str], needed_by: str) -> None:
        """Refreshes the fingerprints, and raises if any of `stages` is then out of date."""
        if not self.is_standalone:
            return
        self.reproduce(FINGERPRINT)
        stale = dvc.stale_stages(self.workspace, stages)
        if names := ", ".join(name for name in stages if name in stale):
            raise DataError(
                f"{needed_by} needs stages that are out of date: {names}. Run their tasks first, "
                "and pass their results to this one."
            )

    @contextmanager
    def in_workspace(self, settings: Settings | None) -> Iterator[Settings]:
        """Changes to the workspace's folder, which the settings' paths are relative to."""
        with _working_directory_lock, chdir(self.workspace.root):
            yield settings or load_settings(self.workspace.params)


@contextmanager
def _step(root: Path | str, heading: str | None = None) -> Iterator[_Step]:
    workspace = _find_workspace(Path(root).expanduser())
    is_standalone = not holds_lock(workspace)
    with lock_workspace(workspace), ProgressCallback() as terminal, ExitStack() as stack:
        callbacks: list[Callback] = [terminal, _PrefectLog()]
        if heading:
            terminal.on_message(f"==> {heading}")
            if heading not in stage_names():  # Trimtab's stages record their own progress.
                callbacks.append(stack.enter_context(ProgressFile(workspace.state, heading)))
        yield _Step(workspace, terminal, CallbackList(*callbacks), is_standalone)


def _find_workspace(root: Path) -> Workspace:
    if not root.is_absolute():
        with _working_directory_lock:  # Another task may be in its own workspace's folder.
            root = root.absolute()
    workspace = Workspace(root.resolve())
    if not workspace.params.is_file():
        raise SettingsError(f"{root} has no params.yaml. Make a workspace with `trimtab init DIR`.")
    return workspace


def _allows_episode_text(workspace: Workspace) -> bool:
    """Reads this one section, because loading all settings needs the workspace's folder."""
    match parse_yaml(read_text(workspace.params), workspace.params.name):
        case {"tracking": dict(section)}:
            return check_section(TrackingSettings, section, "params.yaml: tracking").episode_text
    return TrackingSettings().episode_text


def _run_stage(root: Path | str, name: str) -> State[Outputs]:
    with _step(root, name) as step:
        graph = dvc.stage_graph(step.workspace)
        if name not in graph:
            raise SettingsError(f"dvc.yaml has no stage '{name}'. {suggest(name, list(graph))}")
        # A user's own stage may be meant to run every time, and is then never up to date.
        ancestors = _ancestors(graph, name)
        if not graph[name].runs_first:
            step.require_up_to_date([each for each in stage_names() if each in ancestors], name)
        # Asking first saves starting DVC's process for a stage that is up to date.
        has_run = bool(dvc.stale_stages(step.workspace, [name])) and step.reproduce(name)
        if not has_run:
            step.callback.on_message("Up to date.")
        if name == "evaluate":
            evaluation = read_json(step.workspace.reports / "evaluation.json")
            create_markdown_artifact(_evaluation_markdown(evaluation), key="trimtab-evaluation")
        return Completed(name="Completed" if has_run else "UpToDate", data=graph[name].outputs)


def _ancestors(graph: dict[str, dvc.StageNode], name: str) -> set[str]:
    found = set(graph[name].upstream)
    for each in reversed(graph):
        if each in found:
            found.update(graph[each].upstream)
    return found


def _evaluation_markdown(evaluation: dict[str, Any]) -> str:
    row = (
        "| {name} | {success:.1%} | {low:.1%} to {high:.1%} | {score:.3g} | {valid_format:.1%} "
        "| {tasks} |"
    )
    gain, low, high = (100 * evaluation["rl_vs_sft"][key] for key in ("difference", "low", "high"))
    lines = [
        "| model | success | 95% interval | score | valid format | tasks |",
        "|---|--:|--:|--:|--:|--:|",
        *(row.format_map(evaluation[name] | {"name": name}) for name in ("base", "sft", "rl")),
        "",
        f"RL over SFT: {gain:+.1f} points (paired 95% interval {low:+.1f} to {high:+.1f}).",
    ]
    return "\n".join(lines)
