"""JSON over HTTP, with back-off, a cap on calls, and a key that appears in no message."""

import json
import os
import threading
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import httpx
from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception_type,
    stop_after_attempt,
    wait_exponential,
    wait_random,
)

from trimtab.errors import EpisodeError, SettingsError
from trimtab.utils.hashing import digest
from trimtab.utils.settings import Endpoint

Item = TypeVar("Item")

Result = TypeVar("Result")

_LONGEST_WAIT = 60.0
_BACK_OFF = wait_exponential(0.5, _LONGEST_WAIT) + wait_random(0, 0.25)
_MISCONFIGURED = (401, 403, 404)


class _UnavailableError(EpisodeError):
    retry_after = 0.0


def _wait(state: RetryCallState) -> float:
    asked = getattr(state.outcome and state.outcome.exception(), "retry_after", 0.0)
    return max(_BACK_OFF(state), min(asked, _LONGEST_WAIT))


class Client:
    """A call that fails raises EpisodeError, unless every call would: that is a SettingsError."""

    def __init__(self, name: str, endpoint: Endpoint) -> None:
        self.name, self.endpoint = name, endpoint
        self._calls = 0
        self._counting = threading.Lock()
        variable = endpoint.api_key_env
        self._key = os.environ.get(variable, "").strip() if variable else ""
        if variable and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise SettingsError(f"The variable that endpoints.{name}.api_key_env names has no key.")
        self.headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}

    @cached_property
    def _http(self) -> httpx.Client:
        return httpx.Client(headers=self.headers, timeout=self.endpoint.timeout)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        with self._counting:
            if self._calls >= self.endpoint.max_calls:
                raise SettingsError(
                    f"This stage has made all {self._calls} calls that endpoints.{self.name}."
                    "max_calls allows. Raise it, or run again: answers so far are kept."
                )
            self._calls += 1
        retrying = Retrying(
            retry=retry_if_exception_type(_UnavailableError),
            stop=stop_after_attempt(self.endpoint.retries + 1),
            wait=_wait,
            reraise=True,
        )
        return retrying(self._post_once, self.endpoint.url + path, body)

    def map(
        self, call: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result | EpisodeError]:
        """Each item's result or error, in order, with at most `concurrency` calls in flight."""

        def contained(item: Item) -> Result | EpisodeError:
            try:
                return call(item)
            except EpisodeError as error:
                return error

        with ThreadPoolExecutor(self.endpoint.concurrency) as pool:
            return list(pool.map(contained, items))

    def redact(self, text: str) -> str:
        return text.replace(self._key, "[key]") if self._key else text

    def _post_once(self, url: str, body: dict[str, Any]) -> Any:
        try:
            response = self._http.post(url, json=body)
        except httpx.HTTPError as error:
            cause = self.redact(str(error)) or type(error).__name__
            raise _UnavailableError(f"endpoints.{self.name} did not answer: {cause}") from None
        if response.is_success:
            with suppress(ValueError):
                return response.json()
        status, said = response.status_code, " ".join(self.redact(response.text).split())[:200]
        if status in (401, 403):  # Servers quote parts of a key that they refuse.
            said = "check the key that api_key_env names"
        message = f"endpoints.{self.name} answered {status}: {said}"
        if status in (408, 429) or status >= 500:
            unavailable = _UnavailableError(message)
            with suppress(ValueError):
                unavailable.retry_after = float(response.headers.get("Retry-After", 0))
            raise unavailable
        raise (SettingsError if status in _MISCONFIGURED else EpisodeError)(message)


Reading = TypeVar("Reading")


@dataclass(frozen=True)
class ChatCompletion:
    text: str
    reasoning: str
    calls: list[dict[str, Any]]
    """Each with its `name`, and its `arguments` as JSON text."""
    is_cut: bool


@dataclass(frozen=True)
class ChatClient:
    client: Client
    model: str
    answers: MutableMapping[str, Any] = field(default_factory=dict)
    """Answers that were paid for already, by the hash of their request."""

    def ask(
        self,
        messages: Sequence[dict[str, Any]],
        read: Callable[[ChatCompletion], Reading],
        draw: int = 0,
        /,
        **options: Any,
    ) -> Reading:
        """What `read` makes of the answer. An answer on which it raises is not kept.

        A request is paid for once for each `draw`.
        """
        given = {name: value for name, value in options.items() if value is not None}
        body = {"model": self.model, "messages": list(map(to_openai_message, messages)), **given}
        key = digest([body, draw])
        if (known := self.answers.get(key)) is not None:
            return read(ChatCompletion(**known))
        answer = self._parse(self.client.post("/chat/completions", body))
        reading = read(answer)
        self.answers[key] = vars(answer)
        return reading

    def _parse(self, completion: Any) -> ChatCompletion:
        try:
            choice = json.loads(self.client.redact(json.dumps(completion)))["choices"][0]
            message = choice["message"]
            return ChatCompletion(
                text=(message.get("content") or "").strip(),
                reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
                calls=[dict(call["function"]) for call in message.get("tool_calls") or ()],
                is_cut=choice.get("finish_reason") == "length",
            )
        except (LookupError, TypeError, AttributeError, ValueError):
            raise EpisodeError(f"endpoints.{self.client.name} sent no chat completion") from None


def to_openai_message(message: dict[str, Any]) -> dict[str, Any]:
    """Chat templates take a call's arguments as an object, and endpoints as JSON text."""
    calls = [
        call | {"function": function | {"arguments": json.dumps(function["arguments"])}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message
