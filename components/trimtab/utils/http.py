"""Provides HTTP clients for JSON and OpenAI-compatible chat endpoints.

They retry with backoff, limit the number of calls, and keep API keys out of error messages.
"""

import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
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
from trimtab.images import Image, content_of, content_text, images_of, map_images
from trimtab.utils.hashing import digest
from trimtab.utils.settings import Endpoint

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_WAIT_SECONDS = 60.0
_BACKOFF = wait_exponential(0.5, _MAX_WAIT_SECONDS) + wait_random(0, 0.25)
_SETTINGS_ERROR_STATUSES = (401, 403, 404)


class _RetryableError(EpisodeError):
    retry_after = 0.0


def _wait(state: RetryCallState) -> float:
    retry_after = getattr(state.outcome and state.outcome.exception(), "retry_after", 0.0)
    return max(_BACKOFF(state), min(retry_after, _MAX_WAIT_SECONDS))


class Client:
    """Posts JSON to the endpoint that is configured as `endpoints.NAME`."""

    def __init__(self, name: str, endpoint: Endpoint) -> None:
        self.name, self.endpoint = name, endpoint
        self._calls = 0
        self._calls_lock = threading.Lock()
        variable = endpoint.api_key_env
        self._key = os.environ.get(variable, "").strip() if variable else ""
        if variable and not (self._key and self._key.isascii() and self._key.isprintable()):
            raise SettingsError(f"The variable that endpoints.{name}.api_key_env names has no key.")
        self.headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}

    @cached_property
    def _http(self) -> httpx.Client:
        return httpx.Client(headers=self.headers, timeout=self.endpoint.timeout)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        """Posts `body` to `path` under the endpoint's URL, and returns the decoded JSON response.

        Raises:
            EpisodeError: This call failed, after any retries.
            SettingsError: Every call would fail, because of the key, the URL or `max_calls`.
        """
        with self._calls_lock:
            if self._calls >= self.endpoint.max_calls:
                raise SettingsError(
                    f"This stage has made all {self._calls} calls that endpoints.{self.name}."
                    "max_calls allows. Raise it, or run again: the responses so far are cached."
                )
            self._calls += 1
        retrying = Retrying(
            retry=retry_if_exception_type(_RetryableError),
            stop=stop_after_attempt(self.endpoint.retries + 1),
            wait=_wait,
            reraise=True,
        )
        return retrying(self._post_once, self.endpoint.url + path, body)

    def map(
        self, call: Callable[[Item], Result], items: Iterable[Item]
    ) -> list[Result | EpisodeError]:
        """Applies `call` to each item, with at most `concurrency` calls in flight.

        Returns each item's result, or the EpisodeError that it raised, in the order of `items`.
        """

        def call_or_error(item: Item) -> Result | EpisodeError:
            try:
                return call(item)
            except EpisodeError as error:
                return error

        pool = ThreadPoolExecutor(self.endpoint.concurrency)
        try:
            return list(pool.map(call_or_error, items))
        finally:
            # The calls in flight may take minutes. After an error, their answers are still cached.
            pool.shutdown(wait=not isinstance(sys.exception(), KeyboardInterrupt))

    def redact(self, text: str) -> str:
        """Replaces the API key in `text` with a placeholder."""
        return text.replace(self._key, "[key]") if self._key else text

    def _post_once(self, url: str, body: dict[str, Any]) -> Any:
        try:
            response = self._http.post(url, json=body)
        except httpx.HTTPError as error:
            cause = self.redact(str(error)) or type(error).__name__
            raise _RetryableError(f"endpoints.{self.name} did not answer: {cause}") from None
        if response.is_success:
            with suppress(ValueError):
                return response.json()
        status, detail = response.status_code, " ".join(self.redact(response.text).split())[:200]
        if status in (401, 403):  # The response may quote part of the rejected key.
            detail = "check the key that api_key_env names"
        message = f"endpoints.{self.name} answered {status}: {detail}"
        if status in (408, 429) or status >= 500:
            retryable = _RetryableError(message)
            with suppress(ValueError):
                retryable.retry_after = float(response.headers.get("Retry-After", 0))
            raise retryable
        raise (SettingsError if status in _SETTINGS_ERROR_STATUSES else EpisodeError)(message)


@dataclass(frozen=True)
class ChatCompletion:
    """Holds one response of a chat endpoint. The field names are the response cache's keys."""

    text: str
    reasoning: str
    calls: list[dict[str, Any]]
    """The tool calls, each with its `name` and its `arguments` as JSON text."""
    is_cut: bool
    """Whether the response was truncated at the token limit."""


@dataclass(frozen=True)
class ChatClient:
    """Calls one model of an OpenAI-compatible chat endpoint, and caches its responses."""

    client: Client
    model: str
    cache: MutableMapping[str, Any] = field(default_factory=dict)
    """Earlier completions, keyed by the hash of their request and sample id."""

    def ask(
        self,
        messages: Sequence[dict[str, Any]],
        parse: Callable[[ChatCompletion], Result],
        sample_id: int = 0,
        /,
        **options: Any,
    ) -> Result:
        """Requests a chat completion, and returns `parse(completion)`.

        Args:
            messages: The chat so far.
            parse: Extracts the result. If it raises, the completion is not cached.
            sample_id: Part of the cache key only, so that equal requests can get separate samples.
            **options: More fields of the request, such as `temperature`. None is left out.
        """
        given = {name: value for name, value in options.items() if value is not None}
        body = {"model": self.model, "messages": to_openai_messages(messages), **given}
        key = digest([body, sample_id])
        if (cached := self.cache.get(key)) is not None:
            return parse(ChatCompletion(**cached))
        completion = self._read_response(self.client.post("/chat/completions", body))
        result = parse(completion)
        self.cache[key] = vars(completion)
        return result

    def _read_response(self, response: Any) -> ChatCompletion:
        try:
            choice = json.loads(self.client.redact(json.dumps(response)))["choices"][0]
            message = choice["message"]
            return ChatCompletion(
                text=(message.get("content") or "").strip(),
                reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
                calls=[dict(call["function"]) for call in message.get("tool_calls") or ()],
                is_cut=choice.get("finish_reason") == "length",
            )
        except (LookupError, TypeError, AttributeError, ValueError):
            raise EpisodeError(f"endpoints.{self.client.name} sent no chat completion") from None


def to_openai_messages(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Converts a chat to OpenAI's format, with its pictures inline.

    Only a user's message may hold pictures there, so those of tool results follow in one.
    """
    converted: list[dict[str, Any]] = []
    for are_results, group in groupby(messages, lambda message: message.get("role") == "tool"):
        run = list(group)
        if are_results and (images := images_of(run)):
            run = [each | {"content": content_text(each["content"])} for each in run]
            labelled = (piece for image in images for piece in (str(image), image))
            run.append({"role": "user", "content": content_of(*labelled)})
        converted += map(to_openai_message, map_images(run, _to_image_url))
    return converted


def _to_image_url(image: Any) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": Image.of(image).to_data_url()}}


def to_openai_message(message: dict[str, Any]) -> dict[str, Any]:
    """Converts a chat-template message to OpenAI's format, where tool arguments are JSON text."""
    calls = [
        call | {"function": function | {"arguments": json.dumps(function["arguments"])}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message
