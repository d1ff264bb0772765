"""What every stage is given."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, Self
from uuid import uuid4

from trimtab.build import Builder
from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.datasets.tasks import read_tasks
from trimtab.envs.registry import env_reference
from trimtab.episodes import Split, Task
from trimtab.errors import SettingsError
from trimtab.models.card import ModelCard
from trimtab.settings import Settings, parse_yaml
from trimtab.training.checkpoints import Checkpoints
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks
from trimtab.utils.files import read_json, remove, write_json
from trimtab.utils.hashing import digest, digest_path
from trimtab.utils.source_hash import hash_code, hash_reference
from trimtab.workspace import Workspace

FINGERPRINT = "fingerprint"


def pipeline_text() -> str:
    return files("trimtab.stages").joinpath("pipeline.yaml").read_text(encoding="utf-8")


@cache
def _stages() -> dict[str, Any]:
    return dict(parse_yaml(pipeline_text(), "dvc.yaml")["stages"])


def stage_names() -> list[str]:
    """The stages that compute something, in order."""
    return [name for name in _stages() if name != FINGERPRINT]


def sections_of(stage: str) -> list[str]:
    return list(_stages()[stage].get("params", []))


def inputs_of(stage: str) -> list[str]:
    """The outputs of earlier stages that this one reads."""
    return [path for path in _stages()[stage].get("deps", []) if not path.startswith(".trimtab")]


_QUOTING_STAGES = ("collect", "evaluate")
"""Those that leave episode text in `reports/` when they succeed."""


@dataclass(frozen=True)
class Context:
    stage: str
    workspace: Workspace
    settings: Settings
    callback: Callback = NO_CALLBACK
    ranks: Ranks = SINGLE_PROCESS
    in_pipeline: bool = True
    """False under `trimtab.train`, which uses no MLflow and runs in the caller's process."""
    hash_file: Callable[[Path], str] = field(default_factory=lambda: cache(_hash_users_file))
    """Copies of a context share its cache, since a benchmark's data can be gigabytes."""

    @cached_property
    def build(self) -> Builder:
        state = self.workspace.state
        return Builder(self.settings, state, self.callback, self.ranks, self.in_pipeline)

    def model_card(self, iteration: int | None = None) -> ModelCard:
        """Describes a model that this stage exports. `iteration` is the RL iteration it is from."""
        prompts = self.build.prompts
        return ModelCard(
            prompt=self.settings.prompt,
            system=prompts.system,
            tools=prompts.tools,
            stage=self.stage,
            key=self.key,
            settings=self.own_settings,
            inputs=self.inputs,
            iteration=iteration,
        )

    @contextmanager
    def training_run(self, stage: Literal["sft", "rl"]) -> Iterator[tuple[Callback, Checkpoints]]:
        """Yields a training stage's tracker and checkpoints. Only rank 0 has an MLflow run."""
        attempt = self.ranks.run_on_rank0(lambda: Attempt.begin(self))
        checkpoints = self.build.checkpoints(stage, attempt.folder)
        if self.in_pipeline and self.ranks.is_main_process:
            from trimtab.stages.tracked import mlflow_run

            with mlflow_run(self, attempt.id) as tracker:
                yield tracker, checkpoints
        else:
            yield NO_CALLBACK, checkpoints
        if self.ranks.is_main_process:
            attempt.finish()

    def tasks(self, split: Split) -> list[Task]:
        return read_tasks(self.workspace.tasks(split))

    @cached_property
    def own_settings(self) -> dict[str, Any]:
        """The sections that the stage reads, with every default filled in."""
        sections = set(sections_of(self.stage))
        # How many processes do the work changes no result.
        counts = {name: {"processes"} for name in ("sft", "rl")}
        return self.settings.model_dump(mode="json", include=sections, exclude=counts)

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """All that decides the stage's result, but for the outputs of earlier stages."""
        settings, references, files = self.settings, list[str](), list[Path]()
        if "env" in self.own_settings:
            references += [env_reference(settings.env.name), *settings.env.code()]
            files += settings.env.files()
        if "rewards" in self.own_settings:
            references += [each.function for each in settings.rewards.values() if each.function]
        if "rl" in self.own_settings:
            references += settings.rl.code()
        if self.stage == "tasks":
            files += settings.env.task_files().values()
        if self.stage == "collect" and settings.cloning.logs:
            files.append(settings.cloning.logs)
        if "model" in self.own_settings:
            models = (Path(name).expanduser() for name in settings.model.sources.values())
            files += filter(Path.is_dir, models)
        is_muted = self.stage in _QUOTING_STAGES and not settings.tracking.episode_text
        return ({"episode_text": False} if is_muted else {}) | {
            "code": digest(
                [hash_code([f"trimtab.stages.{self.stage}"]), *map(hash_reference, references)]
            ),
            "settings": digest(self.own_settings),
            "files": [self.hash_file(path.expanduser()) for path in files],
        }

    @cached_property
    def inputs(self) -> dict[str, str]:
        return {path: self.hash_file(self.workspace.root / path) for path in inputs_of(self.stage)}

    @cached_property
    def key(self) -> str:
        """Equal keys mean equal work, so a checkpoint is resumed only under its own key."""
        return digest([self.fingerprint, self.inputs])


def _hash_users_file(path: Path) -> str:
    try:
        return digest_path(path)
    except OSError as error:
        raise SettingsError(f"Cannot read {error.filename}: {error.strerror}.") from error


_ATTEMPT = "attempt.json"
_MAKERS = {"data/demos/episodes.parquet": "collect", "models/sft": "sft", "models/rl": "rl"}


@dataclass(frozen=True)
class Attempt:
    folder: Path
    id: str
    """Written before the MLflow run is made, so that no crash can lose the way back to it."""

    @classmethod
    def begin(cls, context: Context) -> Self:
        folder = context.workspace.state / "checkpoints" / f"{context.stage}-{context.key}"
        if not (folder / _ATTEMPT).exists():
            write_json(folder / _ATTEMPT, {"id": uuid4().hex, "finished": False})
        return cls(folder, read_json(folder / _ATTEMPT)["id"])

    def finish(self) -> None:
        """The checkpoints stay for now: a kill may yet come before DVC has recorded the outputs."""
        write_json(self.folder / _ATTEMPT, {"id": self.id, "finished": True})


def forget_finished_attempts(context: Context) -> None:
    """Frees the checkpoints behind what this stage reads. Unfinished ones stay."""
    for path in inputs_of(context.stage):
        if maker := _MAKERS.get(path):
            for file in context.workspace.state.glob(f"checkpoints/{maker}-*/{_ATTEMPT}"):
                if read_json(file)["finished"]:
                    remove(file.parent)
