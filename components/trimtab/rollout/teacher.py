"""A model behind a chat endpoint plays, so that the student can clone it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trimtab.endpoints.chat import Answer, Chat
from trimtab.episodes import StopReason
from trimtab.markup import read_react
from trimtab.policy.codec import ChatCodec
from trimtab.policy.formats import ReplyFormat, TagFormat
from trimtab.policy.tool_calls import as_call, write_calls
from trimtab.rollout.actor import Cue, Reply, Response
from trimtab.rollout.players import prompt_for, written_reply
from trimtab.rollout.settings import CollectSettings, RolloutSettings

_SEEDS = 2**31  # What every server takes.


@dataclass(frozen=True)
class TeacherActor:
    chat: Chat
    settings: CollectSettings
    codec: ChatCodec
    """The student's: a prompt that is too long for it is not worth paying for."""
    format: ReplyFormat
    limits: RolloutSettings

    def __call__(self, cues: Sequence[Cue]) -> list[Response]:
        prompts = [prompt_for(cue, self.codec, self.limits) for cue in cues]
        asked = [cue for cue, each in zip(cues, prompts, strict=True) if isinstance(each, tuple)]
        answers = iter(self.chat.client.map(self._ask, asked))

        def reply_to(cue: Cue) -> Response:
            if not isinstance(answer := next(answers), Answer):
                return answer
            if answer.is_cut:
                return Reply(answer.text, StopReason.REPLY_LIMIT)
            return written_reply(self._in_our_format(answer), cue, self.codec, self.limits)

        return [
            reply_to(cue) if isinstance(prompt, tuple) else prompt
            for cue, prompt in zip(cues, prompts, strict=True)
        ]

    def _ask(self, cue: Cue) -> Answer:
        assert self.settings.teacher
        options: dict[str, Any] = {
            "tools": list(cue.tools) or None,
            "temperature": self.settings.temperature,
            "seed": cue.seed % _SEEDS,
        }
        options |= self.settings.teacher.options
        # The seed tells one attempt from another, even if the server is not sent it.
        return self.chat.ask(cue.messages, lambda answer: answer, cue.seed, **options)

    def _in_our_format(self, answer: Answer) -> str:
        text, reasoning = answer.text, answer.reasoning.strip()
        if not isinstance(self.format, TagFormat):
            return self.format.write(_with_calls(answer), reasoning)
        if self.settings.replies == "react" and (found := read_react(text)):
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
