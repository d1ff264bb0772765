"""Ties a training stage to its checkpoints and its MLflow run."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trimtab.episodes import Episode
from trimtab.reporting import Reporter
from trimtab.stages.attempts import Attempt
from trimtab.stages.context import Context
from trimtab.stages.provenance import code_tags, locked_hashes
from trimtab.tracking.runs import Run, running, settle_runs
from trimtab.tracking.store import open_store
from trimtab.training.checkpoints import Checkpoints
from trimtab.transcripts import sample_transcripts


class RunReporter(Reporter):
    """Sends measurements and episodes to MLflow, and the rest to the terminal."""

    def __init__(self, run: Run, context: Context) -> None:
        self.run = run
        self._terminal = context.reporter
        self._quotes = context.settings.tracking.episode_text

    def progress(self, label: str, done: int, total: int, note: str = "") -> None:
        self._terminal.progress(label, done, total, note)

    def message(self, text: str) -> None:
        self._terminal.message(text)

    def record(self, step: int, values: Mapping[str, Any]) -> None:
        self.run.log_step(step, values)

    def episodes(self, name: str, episodes: Sequence[Episode]) -> None:
        if self._quotes:
            self.run.log_text(f"episodes/{name}.txt", sample_transcripts(episodes))


@contextmanager
def tracked(context: Context) -> Iterator[tuple[Run | None, Checkpoints]]:
    """Only the leader has a run."""
    settings, ranks, root = context.settings, context.ranks, context.workspace.root
    attempt = ranks.lead(lambda: Attempt.begin(context))
    checkpoints = make_checkpoints(context, attempt.folder)
    if not ranks.is_leader:
        yield None, checkpoints
        return
    with open_store(context.workspace.state) as store:
        settle_runs(store)
        with running(store, settings.registry.name, context.stage, context.key, attempt.id) as run:
            hashes = {f"dvc.{k}": v for k, v in locked_hashes(root).items() if k in context.inputs}
            run.describe(context.own_settings, code_tags(context) | hashes)
            run.tag("trimtab.processes", str(ranks.size))
            run.log_text("settings.json", json.dumps(settings.model_dump(mode="json"), indent=2))
            yield run, checkpoints
    attempt.finish()


def make_checkpoints(context: Context, folder: Path) -> Checkpoints:
    settings, ranks = context.settings, context.ranks
    sharding = settings.compute.model_dump(include={"precision", "zero", "offload"})
    layout = {f"compute.{key}": value for key, value in sharding.items()}
    layout[f"{context.stage}.processes"] = ranks.size
    return Checkpoints(folder, settings.checkpoints, ranks, layout, context.reporter)
