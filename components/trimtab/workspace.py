"""Names the files and folders of a workspace."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from trimtab.episodes import Split
from trimtab.errors import SettingsError


@dataclass(frozen=True)
class Workspace:
    """The folder in which a run keeps its settings, outputs and state."""

    root: Path

    @classmethod
    def current(cls) -> Self:
        """Returns the workspace in the working directory, or raises a SettingsError."""
        workspace = cls(Path.cwd())
        if not workspace.params.is_file():
            raise SettingsError(
                f"{workspace.root} has no params.yaml. Go to a workspace, or make one with "
                "`trimtab init DIR`."
            )
        return workspace

    @property
    def params(self) -> Path:
        return self.root / "params.yaml"

    @property
    def state(self) -> Path:
        """The folder for what DVC does not version: checkpoints, locks and embedded services."""
        return self.root / ".trimtab"

    @property
    def open_flow_run(self) -> Path:
        """The file that names the Prefect run that is running here, or that crashed here."""
        return self.state / "open_flow_run.json"

    @property
    def stage_records(self) -> Path:
        """The folder that records what each stage's outputs were made from."""
        return self.state / "stages"

    @property
    def arena(self) -> Path:
        return self.state / "arena"

    @property
    def demos(self) -> Path:
        return self.root / "data/demos/episodes.parquet"

    @property
    def rl_observations(self) -> Path:
        return self.root / "data/rl_observations.json"

    @property
    def reports(self) -> Path:
        return self.root / "reports"

    @property
    def test_episodes(self) -> Path:
        return self.reports / "episodes.jsonl"

    @property
    def group_samples(self) -> Path:
        """The folder with a few groups of each RL iteration."""
        return self.state / "groups"

    def fingerprint(self, stage: str) -> Path:
        return self.state / "fingerprints" / f"{stage}.json"

    def tasks(self, split: Split) -> Path:
        return self.root / f"data/tasks/{split}.jsonl"

    def model(self, stage: Literal["sft", "rl"]) -> Path:
        return self.root / "models" / stage

    def validation(self, subject: Literal["demos", "rollouts"]) -> Path:
        return self.reports / "validation" / subject
