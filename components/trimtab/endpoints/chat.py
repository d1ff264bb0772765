"""A model behind an OpenAI-compatible chat endpoint."""

import json
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from trimtab.endpoints.client import Client
from trimtab.episodes import Message
from trimtab.errors import EpisodeError
from trimtab.hashing import digest

Reading = TypeVar("Reading")


@dataclass(frozen=True)
class Answer:
    text: str
    reasoning: str
    calls: list[dict[str, Any]]
    """Each with its `name`, and its `arguments` as JSON text."""
    is_cut: bool


@dataclass(frozen=True)
class Chat:
    client: Client
    model: str
    answers: MutableMapping[str, Any] = field(default_factory=dict)
    """Answers that were paid for already, by the hash of their request."""

    def ask(
        self,
        messages: Sequence[Message],
        read: Callable[[Answer], Reading],
        draw: int = 0,
        /,
        **options: Any,
    ) -> Reading:
        """What `read` makes of the answer. An answer on which it raises is not kept.

        A request is paid for once for each `draw`.
        """
        given = {name: value for name, value in options.items() if value is not None}
        body = {"model": self.model, "messages": list(map(on_the_wire, messages)), **given}
        key = digest([body, draw])
        if (known := self.answers.get(key)) is not None:
            return read(Answer(**known))
        answer = self._parse(self.client.post("/chat/completions", body))
        reading = read(answer)
        self.answers[key] = vars(answer)
        return reading

    def _parse(self, completion: Any) -> Answer:
        try:
            choice = json.loads(self.client.redact(json.dumps(completion)))["choices"][0]
            message = choice["message"]
            return Answer(
                text=(message.get("content") or "").strip(),
                reasoning=message.get("reasoning") or message.get("reasoning_content") or "",
                calls=[dict(call["function"]) for call in message.get("tool_calls") or ()],
                is_cut=choice.get("finish_reason") == "length",
            )
        except (LookupError, TypeError, AttributeError, ValueError):
            raise EpisodeError(f"endpoints.{self.client.name} sent no chat completion") from None


def on_the_wire(message: Message) -> Message:
    """Chat templates take a call's arguments as an object, and endpoints as JSON text."""
    calls = [
        call | {"function": function | {"arguments": json.dumps(function["arguments"])}}
        for call in message.get("tool_calls", ())
        for function in [call["function"]]
    ]
    return message | {"tool_calls": calls} if calls else message
