"""`trimtab.train` and `trimtab.evaluate`, which run in the caller's process."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from trimtab.build import Builder
from trimtab.callbacks import Callback, CallbackList
from trimtab.datasets.tasks import read_tasks, write_tasks
from trimtab.envs.contract import Environment
from trimtab.errors import SettingsError
from trimtab.progress import ProgressCallback
from trimtab.settings import Settings, check_settings, parse_yaml
from trimtab.stages.context import Context, stage_names
from trimtab.stages.fingerprint import check_data
from trimtab.stages.runner import protect_users_files, run_if_stale
from trimtab.utils.files import read_json, read_jsonl, read_text
from trimtab.utils.settings import suggest
from trimtab.workspace import Workspace

SettingsLike = str | PathLike[str] | Mapping[str, Any] | Settings
EnvLike = type[Environment] | str | Mapping[str, Any]
CallbackLike = Callback | Callable[[Mapping[str, Any]], object]


@dataclass(frozen=True)
class TrainResult:
    """What `trimtab.train` made. A part that `until` left out is empty."""

    model: Path | None
    """The Hugging Face folder of the RL model, or of the SFT model if the run stopped before RL."""
    history: list[dict[str, Any]]
    """The metrics of each RL iteration, as in `reports/rl.jsonl`."""
    evaluation: dict[str, Any] | None
    """The results of the base, SFT and RL models, as in `reports/evaluation.json`."""


def train(
    settings: SettingsLike,
    *,
    output_dir: str | PathLike[str],
    env: EnvLike | None = None,
    until: str | None = None,
    callbacks: Iterable[CallbackLike] = (),
) -> TrainResult:
    """Runs the pipeline's stages in this process, without git, DVC, Prefect or MLflow.

    Called again, it resumes: a stage reruns only if its settings or inputs changed.

    Args:
        settings: A `params.yaml` file, a mapping with the same keys, or a `Settings`. Relative
            paths in it start from the working directory.
        output_dir: The folder that gets `data/`, `models/`, `reports/` and the checkpoints.
        env: An `Environment` subclass or its name, which replaces `env.name`, or a mapping of
            keys for the `env` section.
        until: The last stage to run, such as `sft`. By default all are run.
        callbacks: `Callback` objects, or functions that take each RL iteration's metrics.

    Raises:
        TrimtabError: A setting or a file is wrong, or a validation stage failed.
    """
    checked, workspace = _read_settings(settings, env), Workspace(Path(output_dir).absolute())
    stages = stage_names()
    if until is not None:
        if until not in stages:
            raise SettingsError(f"There is no stage '{until}'. {suggest(until, stages)}")
        stages = stages[: stages.index(until) + 1]
    _require_one_process(checked, stages)
    with _with_progress(callbacks) as callback:
        context = Context(stages[0], workspace, checked, callback, in_pipeline=False)
        protect_users_files(context, stages)
        check_data(context)
        context.build.check_initial_model()
        for stage in stages:
            callback.on_message(f"==> {stage}")
            if not run_if_stale(replace(context, stage=stage)):
                callback.on_message("Up to date.")
    reports = workspace.reports
    model = workspace.model("rl" if "rl" in stages else "sft")
    return TrainResult(
        model=model if "sft" in stages else None,
        history=read_jsonl(reports / "rl.jsonl") if "rl" in stages else [],
        evaluation=read_json(reports / "evaluation.json") if "evaluate" in stages else None,
    )


def evaluate(
    model: str | PathLike[str],
    settings: SettingsLike,
    *,
    env: EnvLike | None = None,
    callbacks: Iterable[CallbackLike] = (),
) -> dict[str, Any]:
    """Evaluates a model on the test tasks that the settings define.

    Args:
        model: A folder, a Hugging Face name, `models:/NAME/VERSION` or `models:/NAME@ALIAS`.
        settings: As for `train`.
        env: As for `train`.
        callbacks: As for `train`.

    Returns:
        What `trimtab evaluate --json` prints: `success` with its 95% interval from `low` to
        `high`, `tasks`, `valid_format`, `score` and more.
    """
    # The servers in the settings may be in use, or may hold another architecture.
    checked = _read_settings(settings, env).with_local_sampler()
    with _with_progress(callbacks) as callback, TemporaryDirectory() as scratch:
        build = Builder(checked, Workspace(Path.cwd()).state, callback)
        # Tasks go through a file, as in the pipeline, where a tuple in their data becomes a list.
        path = Path(scratch, "test.jsonl")
        write_tasks(path, build.task_lists()["test"])
        results = build.evaluate(build.policy(str(model)), read_tasks(path), str(model))
    return results.summary() | build.versions()


def _read_settings(given: SettingsLike, env: EnvLike | None) -> Settings:
    where, params = "settings", given
    if isinstance(given, Settings):
        if env is None:
            return given
        params = given.model_dump(exclude_unset=True)
    elif isinstance(given, str | PathLike):
        where, params = str(given), parse_yaml(read_text(Path(given)), str(given))
    if not isinstance(params, Mapping):
        raise SettingsError(
            f"{where} should be a mapping of keys and values, or a YAML file's path."
        )
    if isinstance(env, Environment):
        raise SettingsError(
            f"Pass the class, as env={type(env).__name__}: each episode gets its own instance."
        )
    params = dict(params)
    if env is not None:
        section = params.get("env") or {}
        if not isinstance(section, Mapping):
            raise SettingsError(f"{where}: env should be a section of keys and values.")
        params["env"] = {**section, **(env if isinstance(env, Mapping) else {"name": env})}
    return check_settings(params, where)


def _require_one_process(settings: Settings, stages: list[str]) -> None:
    for stage in ("sft", "rl"):
        is_parallel = getattr(settings, stage).processes > 1 or getattr(settings.launch, stage)
        if stage in stages and is_parallel:
            raise SettingsError(
                f"trimtab.train runs in one process, so it cannot follow {stage}.processes or "
                f"launch.{stage}. Leave them out, or use `trimtab run` in a workspace."
            )


class _OnIteration(Callback):
    def __init__(self, function: Callable[[Mapping[str, Any]], object]) -> None:
        self._function = function

    def on_log(self, stage: str, step: int, metrics: Mapping[str, Any]) -> None:
        if stage == "rl":
            self._function(metrics)


@contextmanager
def _with_progress(callbacks: Iterable[CallbackLike]) -> Iterator[Callback]:
    """Combines the user's callbacks with the one that shows progress."""
    own = []
    for each in callbacks if isinstance(callbacks, Iterable) else [callbacks]:
        if isinstance(each, type) or not (isinstance(each, Callback) or callable(each)):
            raise SettingsError(f"A callback should be a Callback object or a function: {each!r}.")
        own.append(each if isinstance(each, Callback) else _OnIteration(each))
    with ProgressCallback() as progress:
        yield CallbackList(progress, *own)
