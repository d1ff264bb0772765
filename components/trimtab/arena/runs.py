"""The files and the MLflow run of each of an arena's runs."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from trimtab.arena.plan import RunSpec
from trimtab.datasets.tasks import split_tasks, write_tasks
from trimtab.envs.contract import Environment
from trimtab.episodes import Task
from trimtab.settings import Settings
from trimtab.stages.context import Context
from trimtab.stages.first_release import ARENA_HASH, dump_for_hashing
from trimtab.tracking.callback import MlflowCallback
from trimtab.tracking.runs import Run, flatten, running
from trimtab.tracking.store import Store
from trimtab.utils.files import read_json, read_jsonl
from trimtab.utils.hashing import digest, digest_path
from trimtab.workspace import Workspace


@dataclass(frozen=True)
class Trial:
    """One run in a workspace. Its folder is named by its key, so no run is done twice."""

    spec: RunSpec
    shared: Context
    """Any context of the workspace, whose cache of file hashes the trial shares."""
    fresh_tasks: Path
    parent_run: str

    @property
    def workspace(self) -> Workspace:
        return self.shared.workspace

    @cached_property
    def context(self) -> Context:
        return replace(self.shared, stage="rl", settings=self.spec.settings)

    @property
    def starts_from_sft(self) -> bool:
        return self.context.settings.has_sft

    @cached_property
    def key(self) -> str:
        """Hashes everything that decides the result."""
        scoring = [
            dump_for_hashing(self.context.settings, "evaluate"),
            digest_path(self.fresh_tasks),
        ]
        scored_on = self.spec.is_tuning or scoring
        return digest([self.context.key, ARENA_HASH, self.starts_from_sft, scored_on])

    @property
    def folder(self) -> Path:
        return self.workspace.arena / self.key

    @property
    def is_done(self) -> bool:
        return (self.folder / "result.json").exists()

    @cached_property
    def result(self) -> dict[str, Any]:
        return read_json(self.folder / "result.json")

    @cached_property
    def by_task(self) -> dict[str, dict[str, float]] | None:
        """Returns the success of each policy on each task. Earlier releases did not store it."""
        path = self.folder / "by_task.json"
        return read_json(path) if path.exists() else None

    @cached_property
    def records(self) -> list[dict[str, Any]]:
        return read_jsonl(self.folder / "rl.jsonl")

    def mlflow_run(self, store: Store) -> AbstractContextManager[Run]:
        """Opens the trial's MLflow run, nested under the arena's."""
        experiment, name = self.context.settings.registry.name, self.spec.name
        attempt = digest([self.parent_run, name, self.key])
        return running(store, experiment, name, self.key, attempt, self.parent_run)

    def log(self, run: Run) -> None:
        """Logs a finished trial to MLflow in full, since another arena may have trained it."""
        run.describe(self.context.own_settings, {"trimtab.contestant": self.spec.config})
        tracker = MlflowCallback(run, episode_text=False)
        for record in self.records:
            tracker.on_log("rl", record["iteration"], record)
        numbers = flatten(self.result, "arena.").items()
        run.log_metrics({name: each for name, each in numbers if isinstance(each, int | float)})


def draw_fresh_tasks(context: Context, count: int) -> Path:
    """Writes up to `count` tasks of the validation split that are not in its list.

    If the environment has no others, it writes the validation list. Returns the file's path.
    """
    path = context.workspace.arena / f"tasks-{digest([context.key, count])}.jsonl"
    if not path.exists():
        listed = context.tasks("validation")
        taken, share = {task.id for task in listed}, math.ceil(count / len(context.settings.parts))

        def draw(name: str, env: Environment, settings: Settings) -> list[Task]:
            own = [task.alone for task in listed if task.part == name]
            sizes = {"train": 1, "draw": 0, "validation": len(own) + share, "test": 1}
            drawn = split_tasks(env, settings.tasks.model_copy(update=sizes))["validation"]
            return [task for task in drawn if task.in_part(name).id not in taken][:share] or own

        write_tasks(path, context.build.tasks_of_parts(draw))
    return path
