"""What every stage is given."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from trimtab.datasets.tasks import read_tasks
from trimtab.envs.registry import EnvFactory, reference_of
from trimtab.episodes import Split, Task
from trimtab.errors import SettingsError
from trimtab.hashing import digest, digest_path
from trimtab.ranks import ALONE, Ranks
from trimtab.reporting import SILENT, Reporter
from trimtab.rollout.settings import SamplerSettings
from trimtab.settings import Settings
from trimtab.stages.graph import inputs_of, sections_of
from trimtab.stages.source_code import hash_code, hash_reference
from trimtab.workspace import Workspace

if TYPE_CHECKING:
    from trimtab.endpoints.client import Client

_QUOTING_STAGES = ("collect", "evaluate")
"""Those that leave episode text in `reports/` when they succeed."""


@dataclass(frozen=True)
class Context:
    stage: str
    workspace: Workspace
    settings: Settings
    reporter: Reporter = SILENT
    ranks: Ranks = ALONE
    clients: dict[str, "Client"] = field(default_factory=dict)
    hash_file: Callable[[Path], str] = field(default_factory=lambda: cache(_hash_users_file))
    """Copies of a context share its cache, since a benchmark's data can be gigabytes."""

    @cached_property
    def make_env(self) -> EnvFactory:
        return EnvFactory(self.settings.env.model_dump(mode="json"), self.settings.endpoints)

    def sampling_locally(self) -> Self:
        local = self.settings.model_copy(update={"sampler": SamplerSettings()})
        return replace(self, settings=local)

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
            references += [reference_of(settings.env.name), *settings.env.code()]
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
