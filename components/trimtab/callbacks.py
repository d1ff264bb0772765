"""The callback through which training reports, so that it needs no terminal and no tracker."""

from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.episodes import Episode, Group


class Callback:
    """Receives events from a run. Subclass it and override the methods that you need."""

    def on_log(self, stage: str, step: int, metrics: Mapping[str, Any]) -> None:
        """Receives the metrics of an SFT step or an RL iteration.

        Args:
            stage: `sft` or `rl`.
            step: How many steps or iterations are finished.
            metrics: For RL, the object that is appended to `rl.jsonl`.
        """

    def on_episodes(self, name: str, episodes: Sequence[Episode]) -> None:
        """Receives the demonstrations, or a validation's episodes (`validation-0010`)."""

    def on_groups(self, metrics: Mapping[str, Any], groups: Sequence[Group]) -> None:
        """Receives the groups that an RL iteration trains on, before the update.

        Args:
            metrics: The iteration's number, and the metrics of its rollouts.
            groups: The groups that the filter kept. Each trained turn has its `advantage`.
        """

    def on_progress(self, label: str, done: int, total: int, note: str = "") -> None:
        """Reports that `done` of the `total` units of the work called `label` are finished."""

    def on_message(self, text: str) -> None:
        """Receives a message that the user should read."""


class MessageList(Callback):
    """Keeps the messages. Its `str` indents them, for a check to print under its own line."""

    def __init__(self) -> None:
        self.texts: list[str] = []

    def on_message(self, text: str) -> None:
        self.texts.append(text)

    def __str__(self) -> str:
        return "".join(f"\n{'':7}{text}" for text in self.texts)


class CallbackList(Callback):
    """Passes every event to each of several callbacks, in order."""

    def __init__(self, *callbacks: Callback) -> None:
        self._callbacks = callbacks

    def on_log(self, stage: str, step: int, metrics: Mapping[str, Any]) -> None:
        for callback in self._callbacks:
            callback.on_log(stage, step, metrics)

    def on_episodes(self, name: str, episodes: Sequence[Episode]) -> None:
        for callback in self._callbacks:
            callback.on_episodes(name, episodes)

    def on_groups(self, metrics: Mapping[str, Any], groups: Sequence[Group]) -> None:
        for callback in self._callbacks:
            callback.on_groups(metrics, groups)

    def on_progress(self, label: str, done: int, total: int, note: str = "") -> None:
        for callback in self._callbacks:
            callback.on_progress(label, done, total, note)

    def on_message(self, text: str) -> None:
        for callback in self._callbacks:
            callback.on_message(text)


NO_CALLBACK = Callback()
