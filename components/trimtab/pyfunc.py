"""Adapts an Agent to `mlflow.pyfunc.load_model`.

Registered model versions refer to this module by name, so it must not move.
"""

from collections.abc import Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.agent import Agent
from trimtab.errors import DataError


@dataclass(frozen=True)
class PyfuncModel:
    agent: Agent

    def predict(self, model_input: Any, params: Mapping[str, Any] | None = None) -> list[str]:
        """Returns one reply for each input.

        Args:
            model_input: An observation as text, a mapping with `messages`, a list of either, or a
                DataFrame with a `messages` column. Messages may hold pictures inline.
            params: Keyword arguments of `Agent.reply`: `seed`, `temperature` and `part`.
        """
        if hasattr(model_input, "columns"):
            model_input = model_input.to_dict("records")
        is_single = isinstance(model_input, str | Mapping)
        return [
            self._reply(each, params or {})
            for each in ([model_input] if is_single else model_input)
        ]

    def _reply(self, given: Any, params: Mapping[str, Any]) -> str:
        if isinstance(given, Mapping) and "messages" in given:
            if any(_has_pictures(given.get(key)) for key in ("images", "image")):
                raise DataError(
                    "An input has pictures beside its 'messages', which the model would not see. "
                    "Put each inside a message, as an inline 'image_url' part."
                )
            given = given["messages"]
        elif not isinstance(given, str):
            raise DataError(f"An input should be text, or have 'messages'. This is {given!r:.80}.")
        return self.agent.reply(given, **params)


def _has_pictures(field: Any) -> bool:
    # A DataFrame fills in NaN for a row without the field.
    is_empty = isinstance(field, Sized) and len(field) == 0
    return not (field is None or isinstance(field, float) or is_empty)


def _load_pyfunc(path: str) -> PyfuncModel:
    return PyfuncModel(Agent(Path(path)))
