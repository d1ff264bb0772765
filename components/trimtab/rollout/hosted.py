"""A model behind a chat endpoint plays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trimtab.endpoints.chat import Answer, Chat
from trimtab.episodes import StopReason
from trimtab.markup import read_react
from trimtab.policy.formats import ReplyFormat, TagFormat
from trimtab.policy.tool_calls import as_call, write_calls
from trimtab.rollout.actor import Cue, Reply, Response

_SEEDS = 2**31  # What every server takes.


@dataclass(frozen=True)
class HostedActor:
    chat: Chat
    format: ReplyFormat
    options: Mapping[str, Any]
    """Fields of each request. A None leaves one out."""
    reads_react: bool = False

    def __call__(self, cues: Sequence[Cue]) -> Sequence[Response]:
        return self.chat.client.map(self._reply, cues)

    def _reply(self, cue: Cue) -> Reply:
        options = {"tools": list(cue.tools) or None, "seed": cue.seed % _SEEDS, **self.options}
        # The seed tells one attempt from another, even if the server is not sent it.
        answer = self.chat.ask(cue.messages, lambda answer: answer, cue.seed, **options)
        if answer.is_cut:
            return Reply(answer.text, StopReason.REPLY_LIMIT)
        return Reply(self._in_our_format(answer))

    def _in_our_format(self, answer: Answer) -> str:
        text, reasoning = answer.text, answer.reasoning.strip()
        if not isinstance(self.format, TagFormat):
            return self.format.write(_with_calls(answer), reasoning)
        if self.reads_react and (found := read_react(text)):
            return self.format.write(found[1], found[0])
        # A server may have taken the think block out of the reply.
        if (bare := TagFormat(thinking=False).parse(text)).well_formed:
            return self.format.write(bare.actions[0], reasoning)
        return text


def _with_calls(answer: Answer) -> str:
    try:
        return write_calls(answer.text, [as_call(call) for call in answer.calls])
    except ValueError:  # Kept as it came, to be played as the broken call that it is.
        return f"{answer.text}<tool_call>{answer.calls}"
