"""Posts events to a webhook. Its address is often a secret, so no file or message holds it."""

import os
import sys
from collections.abc import Mapping
from typing import Any, Literal

import httpx
from tenacity import Retrying, stop_after_attempt, wait_fixed

from trimtab.callbacks import Callback
from trimtab.errors import redact_passwords
from trimtab.training.state import events_of
from trimtab.utils.files import FORMAT_VERSION

VARIABLE = "TRIMTAB_WEBHOOK_URL"
_TRIES = 3
_TIMEOUT_SECONDS = 5

Topic = Literal["failure", "guard", "promotion", "refusal", "rollback"]


def announce(topic: Topic, model: str, text: str, **details: object) -> None:
    """Posts an event, if a webhook is set. A failure is printed and stops nothing.

    Args:
        topic: The kind of event.
        model: The registered model's name.
        text: The message for people.
        **details: Further fields of the JSON body.
    """
    if not (url := os.environ.get(VARIABLE, "").strip()):
        return
    body = {"format_version": FORMAT_VERSION, "event": topic, "model": model, **details}
    body["text"] = f"{model}: {redact_passwords(text)}"
    retrying = Retrying(stop=stop_after_attempt(_TRIES), wait=wait_fixed(1), reraise=True)
    try:
        retrying(lambda: httpx.post(url, json=body, timeout=_TIMEOUT_SECONDS).raise_for_status())
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        cause = getattr(getattr(error, "response", None), "status_code", type(error).__name__)
        print(f"The webhook at {VARIABLE} missed a {topic} event: {cause}.", file=sys.stderr)


class GuardWebhook(Callback):
    """Sends the guard's events in an RL run to the webhook."""

    def __init__(self, model: str) -> None:
        self._model = model

    def on_log(self, stage: str, step: int, metrics: Mapping[str, Any]) -> None:
        for iteration, event in events_of([metrics]):
            text = f"Iteration {iteration}: {event.text}"
            announce("guard", self._model, text, kind=event.kind, iteration=iteration)
