"""Ties a training stage to its checkpoints and its MLflow run."""

import json
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trimtab.episodes import Episode
from trimtab.files import read_text
from trimtab.reporting import Reporter
from trimtab.settings import parse_yaml
from trimtab.stages.attempts import Attempt
from trimtab.stages.context import Context
from trimtab.tracking.runs import Run, running
from trimtab.tracking.store import open_store
from trimtab.training.checkpoints import Checkpoints
from trimtab.transcripts import sample_transcripts

_PACKAGES = ("trimtab", "torch", "transformers", "deepspeed")


class RunReporter(Reporter):
    """Sends measurements and episodes to MLflow, and the rest to the terminal."""

    def __init__(self, run: Run, terminal: Reporter) -> None:
        self.run = run
        self._terminal = terminal

    def progress(self, label: str, done: int, total: int, note: str = "") -> None:
        self._terminal.progress(label, done, total, note)

    def message(self, text: str) -> None:
        self._terminal.message(text)

    def record(self, step: int, values: Mapping[str, Any]) -> None:
        self.run.log_step(step, values)

    def episodes(self, name: str, episodes: Sequence[Episode]) -> None:
        self.run.log_text(f"episodes/{name}.txt", sample_transcripts(episodes))


@contextmanager
def tracked(context: Context) -> Iterator[tuple[Run | None, Checkpoints]]:
    """Only the leader has a run."""
    settings, ranks = context.settings, context.ranks
    attempt = ranks.lead(lambda: Attempt.begin(context))
    checkpoints = make_checkpoints(context, attempt.folder)
    if not ranks.is_leader:
        yield None, checkpoints
        return
    with (
        open_store(context.workspace.state) as store,
        running(store, settings.registry.name, context.stage, context.key, attempt.id) as run,
    ):
        run.describe(context.own_settings, _code_tags(context) | _data_tags(context))
        run.tag("trimtab.processes", str(ranks.size))
        run.log_text("settings.json", json.dumps(settings.model_dump(mode="json"), indent=2))
        yield run, checkpoints
    attempt.finish()


def make_checkpoints(context: Context, folder: Path) -> Checkpoints:
    settings, ranks = context.settings, context.ranks
    sharding = settings.compute.model_dump(include={"precision", "zero", "offload"})
    layout = {f"compute.{key}": value for key, value in sharding.items()}
    layout[f"{context.stage}.processes"] = ranks.size
    return Checkpoints(folder, settings.checkpoints, ranks, layout)


def _code_tags(context: Context) -> dict[str, str]:
    tags = {f"version.{package}": version(package) for package in _PACKAGES}
    tags["version.code"] = context.fingerprint["code"]
    tags["version.env"] = context.make_env().version
    head = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    found = subprocess.run(
        head, cwd=context.workspace.root, capture_output=True, text=True, check=False
    )
    if found.returncode == 0:
        tags["mlflow.source.git.commit"] = found.stdout.strip()
    return tags


def _data_tags(context: Context) -> dict[str, str]:
    """DVC's hash of each input, as `dvc.lock` records it."""
    lock = context.workspace.root / "dvc.lock"
    recorded = (parse_yaml(read_text(lock), lock.name) if lock.exists() else None) or {}
    return {
        f"dvc.{output['path']}": output["md5"]
        for stage in recorded.get("stages", {}).values()
        for output in stage.get("outs", ())
        if output["path"] in context.inputs
    }
