"""Logs a training stage to an MLflow run."""

from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.callbacks import Callback
from trimtab.episodes import Episode
from trimtab.tracking.charts import points
from trimtab.tracking.runs import Run
from trimtab.training.state import events_of
from trimtab.transcripts import sample_transcripts


class MlflowCallback(Callback):
    """Sends metrics, the guard's events and sample episodes to a run."""

    def __init__(self, run: Run, episode_text: bool) -> None:
        self._run, self._episode_text = run, episode_text

    def on_log(self, stage: str, step: int, metrics: Mapping[str, Any]) -> None:
        if stage == "sft":
            self._run.log_step(step, metrics)
            return
        for point in points(metrics):
            self._run.log_step(*point)
        for iteration, event in events_of([metrics]):
            self._run.tag(f"guard.{iteration:04d}.{event.kind}", event.text)

    def on_episodes(self, name: str, episodes: Sequence[Episode]) -> None:
        if self._episode_text:
            self._run.log_text(f"episodes/{name}.txt", sample_transcripts(episodes))
