"""Defines the stage graph, and the context that gives a stage its settings, files and key."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any, Literal, Self
from uuid import uuid4

from trimtab.build import Builder
from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.datasets.tasks import read_tasks
from trimtab.env_settings import PART_SECTIONS
from trimtab.envs.registry import env_reference
from trimtab.episodes import Split, Task, in_part
from trimtab.errors import SettingsError
from trimtab.models.card import ModelCard, PromptCard
from trimtab.settings import Settings, parse_yaml
from trimtab.stages.first_release import STAGE_HASHES, dump_for_hashing, hash_plugin
from trimtab.stages.versions import VERSIONS
from trimtab.tracking.provenance import locked_hashes, version_tags
from trimtab.training.checkpoints import Checkpoints
from trimtab.utils.distributed import SINGLE_PROCESS, Ranks
from trimtab.utils.files import read_json, remove, write_json
from trimtab.utils.hashing import digest, digest_path
from trimtab.utils.source_hash import hash_each_file
from trimtab.workspace import Workspace

FINGERPRINT = "fingerprint"


def pipeline_text() -> str:
    """Returns the text of a new workspace's `dvc.yaml`."""
    return files("trimtab.stages").joinpath("pipeline.yaml").read_text(encoding="utf-8")


@cache
def _stages() -> dict[str, Any]:
    return dict(parse_yaml(pipeline_text(), "dvc.yaml")["stages"])


def stage_names() -> list[str]:
    """Returns the seven stages in order, without `fingerprint`."""
    return [name for name in _stages() if name != FINGERPRINT]


def sections_of(stage: str) -> list[str]:
    """Returns the sections of `params.yaml` that a stage reads."""
    return list(_stages()[stage].get("params", []))


def inputs_of(stage: str) -> list[str]:
    """Returns the outputs of earlier stages that this one reads."""
    return [path for path in _stages()[stage].get("deps", []) if not path.startswith(".trimtab")]


def outputs_of(stage: str) -> list[str]:
    """Returns the paths that a stage writes, with its metrics and plots."""
    listed = (
        each for kind in ("outs", "metrics", "plots") for each in _stages()[stage].get(kind, [])
    )
    return [each if isinstance(each, str) else next(iter(each)) for each in listed]


def producer_of(path: str) -> str:
    """Returns the stage that writes an output."""
    return next(stage for stage in stage_names() if path in outputs_of(stage))


_STAGES_WITH_EPISODE_TEXT = ("collect", "evaluate")
"""These leave episode text in `reports/`, unless `tracking.episode_text` is false."""


@dataclass(frozen=True)
class Context:
    """Everything that one stage needs in order to run."""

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
        prompts = {name: part.prompts for name, part in self.build.parts.items()}
        parts = {
            name: PromptCard(prompt=own.settings, system=own.system, tools=own.tools)
            for name, own in prompts.items()
        }
        return ModelCard(
            **dict(parts.pop("", PromptCard(prompt=self.settings.policy_prompt))),
            parts=parts,
            stage=self.stage,
            key=self.key,
            settings=self.hashed_settings,
            inputs=self.inputs,
            iteration=iteration,
        )

    @contextmanager
    def training_run(self, stage: Literal["sft", "rl"]) -> Iterator[tuple[Callback, Checkpoints]]:
        """Yields a training stage's tracker and checkpoints. Only rank 0 has an MLflow run."""
        attempt = self.ranks.run_on_rank0(lambda: Attempt.begin(self))
        checkpoints = self.build.checkpoints(stage, attempt.folder)
        if self.in_pipeline and self.ranks.is_main_process:
            with self._mlflow_run(attempt.id) as tracker:
                yield tracker, checkpoints
        else:
            yield NO_CALLBACK, checkpoints
        if self.ranks.is_main_process:
            attempt.finish()

    @contextmanager
    def _mlflow_run(self, attempt_id: str) -> Iterator[Callback]:
        # `trimtab.train` must not import MLflow.
        from trimtab.tracking.callback import MlflowCallback
        from trimtab.tracking.runs import SETTINGS_FILE, flush_pending_runs, running
        from trimtab.tracking.store import open_store

        settings, locked = self.settings, locked_hashes(self.workspace.root)
        hashes = {f"dvc.{path}": md5 for path, md5 in locked.items() if path in self.inputs}
        with open_store(self.workspace.state) as store:
            flush_pending_runs(store)
            with running(store, settings.registry.name, self.stage, self.key, attempt_id) as run:
                run.describe(self.own_settings, self.version_tags() | hashes)
                run.tag("trimtab.processes", str(self.ranks.size))
                run.log_text(SETTINGS_FILE, json.dumps(settings.model_dump(mode="json"), indent=2))
                yield MlflowCallback(run, settings.tracking.episode_text)

    def version_tags(self) -> dict[str, str]:
        """Returns MLflow tags for the versions of the libraries, the environment and the code."""
        env_version = self.build.env_version()
        return version_tags(self.workspace.root, self.fingerprint["code"], env_version)

    def tasks(self, split: Split) -> list[Task]:
        return read_tasks(self.workspace.tasks(split))

    @cached_property
    def own_settings(self) -> dict[str, Any]:
        """Returns the sections that the stage reads, with every default filled in."""
        sections = set(sections_of(self.stage))
        return _without_processes(self.settings.model_dump(mode="json", include=sections))

    @cached_property
    def hashed_settings(self) -> dict[str, Any]:
        """Returns `own_settings` without the newer settings that are at their default."""
        settings = self.settings
        by_part = self.own_settings.keys() & PART_SECTIONS if settings.is_mixture else set()
        sections = {
            name: dump_for_hashing(settings, name)
            for name in self.own_settings
            if name not in by_part
        }
        if settings.is_mixture:
            # Of each part, a stage depends only on the sections that it reads.
            parts = {
                name: {section: dump_for_hashing(part, section) for section in sorted(by_part)}
                | ({"weight": settings.weights[name]} if self.stage == "rl" else {})
                for name, part in settings.parts.items()
            }
            sections["env"] = {"name": settings.env.name, "parts": parts}
        if settings.is_continual:
            # They reach DVC through the fingerprint, so any `dvc.yaml` follows them.
            continual = {"from": settings.model.warm_start, "replay": settings.continual.replay}
            if self.stage == "collect":
                for name, part in settings.parts.items():
                    continual[in_part(name, "min_episodes")] = part.validate_demos.min_episodes
            sections["continual"] = continual
        return _without_processes(sections)

    @cached_property
    def tracked_settings(self) -> dict[str, Any]:
        """Returns every setting that is part of the fingerprint, by section."""
        if self.stage not in _STAGES_WITH_EPISODE_TEXT:
            return self.hashed_settings
        tracking = {"episode_text": self.settings.tracking.episode_text}
        return self.hashed_settings | {"tracking": tracking}

    @property
    def plugins(self) -> list[str]:
        """Returns the references to code in the stage's settings, such as `my_env.py:MyEnv`."""
        settings, sections, references = self.settings, sections_of(self.stage), []
        for part in settings.parts.values():
            if "env" in sections:
                references += [env_reference(part.env.name), *part.env.code()]
            if "rewards" in sections:
                references += [each.function for each in part.rewards.values() if each.function]
        if "rl" in sections:
            references += settings.rl.code()
        return references

    @cached_property
    def logged_images(self) -> list[Path]:
        """Returns the files of the pictures that the logs list by path."""
        parts = self.settings.parts.values()
        if not (logs := [part.cloning.logs for part in parts if part.cloning.logs]):
            return []
        from trimtab.datasets.importers.image_files import image_files  # It imports PyArrow.

        return [path for log in logs for path in image_files(log.expanduser())]

    @property
    def data_files(self) -> list[Path]:
        """Returns the user's data files and model folders that the stage reads."""
        settings, sections, paths = self.settings, sections_of(self.stage), []
        for part in settings.parts.values():
            if "env" in sections:
                paths += part.env.files()
            if self.stage == "tasks":
                paths += part.env.task_files().values()
            if self.stage == "collect" and part.cloning.logs:
                paths.append(part.cloning.logs)
        if self.stage == "collect":
            paths += self.logged_images
        if "model" in sections or settings.is_continual:
            models = (Path(name).expanduser() for name in settings.model.sources.values())
            paths += filter(Path.is_dir, models)
        return paths

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """Hashes all that decides the stage's result, except the outputs of earlier stages.

        Trimtab's own source is no part of it, so that an upgrade reruns nothing.
        """
        omits_text = "tracking" in self.tracked_settings and not self.settings.tracking.episode_text
        return ({"episode_text": False} if omits_text else {}) | {
            "code": digest([STAGE_HASHES.get(self.stage), *map(hash_plugin, self.plugins)]),
            "settings": digest(self.hashed_settings),
            "files": [self.hash_file(path.expanduser()) for path in self.data_files],
        }

    @cached_property
    def code_hashes(self) -> dict[str, str]:
        """Hashes each of the user's source files that the stage runs."""
        return dict(pair for each in self.plugins for pair in hash_each_file(each).items())

    @cached_property
    def file_hashes(self) -> dict[str, str]:
        """Hashes each of the user's source and data files, so that a change can be named."""
        data = {str(path): self.hash_file(path.expanduser()) for path in self.data_files}
        return self.code_hashes | data

    @cached_property
    def inputs(self) -> dict[str, str]:
        """Hashes each output of an earlier stage that this one reads."""
        return {path: self.hash_file(self.workspace.root / path) for path in inputs_of(self.stage)}

    @property
    def made_from(self) -> dict[str, Any]:
        """Returns the parts of the key one by one, to compare with those of another run."""
        return {"settings": self.tracked_settings, "files": self.file_hashes, "inputs": self.inputs}

    @cached_property
    def key(self) -> str:
        """Hashes the fingerprint and the inputs. A checkpoint is resumed only under its own key."""
        return digest([self.fingerprint, self.inputs])


def _without_processes(sections: dict[str, Any]) -> dict[str, Any]:
    """The number of processes changes no result."""
    for name in {"sft", "rl"} & sections.keys():
        del sections[name]["processes"]
    return sections


def _hash_users_file(path: Path) -> str:
    try:
        return digest_path(path)
    except OSError as error:
        raise SettingsError(f"Cannot read {error.filename}: {error.strerror}.") from error


_ATTEMPT_FILE = "attempt.json"


@dataclass(frozen=True)
class Attempt:
    """A resumable run of a stage under one key. It lasts across restarts."""

    folder: Path
    """The folder of its checkpoints."""
    id: str
    """Identifies its MLflow run. It is written first, so that a crash cannot lose the run."""
    finished: bool = False
    version: int = 1
    """The version of the stage that began it."""
    made_from: dict[str, Any] | None = None
    """The settings, files and inputs behind its key. The first release did not record them."""
    retired: bool = False
    """Whether it is finished, and is kept only so that a larger budget can go on from it."""

    @classmethod
    def begin(cls, context: Context) -> Self:
        """Returns the attempt with the context's key, which is created if there is none."""
        if attempt := cls.find(context):
            return attempt
        version = VERSIONS[context.stage].number
        attempt = cls(cls._folder(context), uuid4().hex, False, version, context.made_from)
        attempt._write()
        return attempt

    @classmethod
    def find(cls, context: Context) -> Self | None:
        """Returns the attempt with the context's key, if there is one."""
        folder = cls._folder(context)
        return cls._read(folder) if (folder / _ATTEMPT_FILE).exists() else None

    @classmethod
    def all(cls, workspace: Workspace, stage: str) -> list[Self]:
        """Returns a stage's attempts under every key."""
        found = workspace.state.glob(f"checkpoints/{stage}-*/{_ATTEMPT_FILE}")
        return [cls._read(file.parent) for file in sorted(found)]

    @property
    def has_progress(self) -> bool:
        return any(path.name != _ATTEMPT_FILE for path in self.folder.glob("[!.]*"))

    def finish(self) -> None:
        """Marks it as finished. Its checkpoints stay until DVC has recorded the outputs."""
        replace(self, finished=True)._write()

    def retire(self) -> None:
        replace(self, retired=True)._write()

    def hand_over(self, context: Context) -> Self:
        """Returns an attempt with the context's key, which has this one's checkpoints."""
        # MLflow cannot change a run's settings, so it needs a new id.
        heir = type(self)(self.folder, uuid4().hex, False, self.version, context.made_from)
        heir._write()  # First, so that the new key never finds a finished attempt.
        remove(self._folder(context))
        return replace(heir, folder=self.folder.rename(self._folder(context)))

    @staticmethod
    def _folder(context: Context) -> Path:
        return context.workspace.state / "checkpoints" / f"{context.stage}-{context.key}"

    @classmethod
    def _read(cls, folder: Path) -> Self:
        return cls(folder, **read_json(folder / _ATTEMPT_FILE))

    def _write(self) -> None:
        stored = {name: value for name, value in vars(self).items() if name != "folder"}
        write_json(self.folder / _ATTEMPT_FILE, stored)
