"""What `mlflow.pyfunc.load_model` loads. Registered versions name this module, so it stays here."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.agent import Agent
from trimtab.errors import DataError


@dataclass(frozen=True)
class Replier:
    agent: Agent

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> list[str]:
        """A reply for each observation or chat, given as a list or as the rows of a DataFrame."""
        if hasattr(model_input, "columns"):
            model_input = model_input.to_dict("records")
        is_one = isinstance(model_input, str | Mapping)
        return [
            self._reply(each, params or {}) for each in ([model_input] if is_one else model_input)
        ]

    def _reply(self, given: Any, params: Mapping[str, Any]) -> str:
        if isinstance(given, Mapping) and "messages" in given:
            given = given["messages"]
        elif not isinstance(given, str):
            raise DataError(f"An input should be text, or have 'messages'. This is {given!r:.80}.")
        return self.agent.reply(given, **params)


def _load_pyfunc(path: str) -> Replier:
    return Replier(Agent(Path(path)))
