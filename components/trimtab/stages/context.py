"""What every stage is given."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from trimtab.datasets.tasks import read_tasks
from trimtab.envs.contract import Environment
from trimtab.envs.registry import BUILT_IN, make_environment
from trimtab.episodes import Split, Task
from trimtab.errors import SettingsError
from trimtab.hashing import digest, digest_path
from trimtab.policy.settings import SCRATCH
from trimtab.reporting import SILENT, Reporter
from trimtab.settings import Settings
from trimtab.stages.graph import inputs_of, sections_of
from trimtab.stages.source_code import hash_code
from trimtab.workspace import Workspace


@dataclass(frozen=True)
class Context:
    stage: str
    workspace: Workspace
    settings: Settings
    reporter: Reporter = SILENT

    def make_env(self) -> Environment:
        return make_environment(self.settings.env)

    def tasks(self, split: Split) -> list[Task]:
        return read_tasks(self.workspace.tasks(split))

    @cached_property
    def own_settings(self) -> dict[str, Any]:
        """The sections that the stage reads, with every default filled in."""
        return self.settings.model_dump(mode="json", include=set(sections_of(self.stage)))

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """All that decides the stage's result, but for the outputs of earlier stages."""
        modules, files = [f"trimtab.stages.{self.stage}"], list[Path]()
        if "env" in self.own_settings:
            modules.append(BUILT_IN[self.settings.env.name].partition(":")[0])
            files += self.settings.env.files()
        model = Path(self.settings.model.name).expanduser()
        if "model" in self.own_settings and self.settings.model.name != SCRATCH and model.is_dir():
            files.append(model)
        return {
            "code": hash_code(modules),
            "settings": digest(self.own_settings),
            "files": [_hash_users_file(path) for path in files],
        }

    @cached_property
    def inputs(self) -> dict[str, str]:
        return {path: digest_path(self.workspace.root / path) for path in inputs_of(self.stage)}

    @cached_property
    def key(self) -> str:
        """Equal keys mean equal work, so a checkpoint is resumed only under its own key."""
        return digest([self.fingerprint, self.inputs])


def _hash_users_file(path: Path) -> str:
    try:
        return digest_path(path)
    except OSError as error:
        raise SettingsError(f"Cannot read {error.filename}: {error.strerror}.") from error
