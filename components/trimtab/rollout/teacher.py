"""A hosted model plays, so that the student can clone it."""

from collections.abc import Sequence
from dataclasses import dataclass

from trimtab.episodes import StopReason
from trimtab.policy.codec import ChatCodec
from trimtab.rollout.actor import Cue, Reply, Response
from trimtab.rollout.hosted import HostedActor
from trimtab.rollout.players import prompt_for, written_reply
from trimtab.rollout.settings import RolloutSettings


@dataclass(frozen=True)
class TeacherActor:
    teacher: HostedActor
    codec: ChatCodec
    """The student's: a prompt that is too long for it is not worth paying for."""
    limits: RolloutSettings

    def __call__(self, cues: Sequence[Cue]) -> list[Response]:
        prompts = [prompt_for(cue, self.codec, self.limits) for cue in cues]
        asked = [cue for cue, each in zip(cues, prompts, strict=True) if isinstance(each, tuple)]
        replies = iter(self.teacher(asked))

        def reply_to(cue: Cue) -> Response:
            reply = next(replies)
            if isinstance(reply, Reply) and reply.stop_reason is StopReason.END_OF_REPLY:
                return written_reply(reply.text, cue, self.codec, self.limits)
            return reply

        return [
            reply_to(cue) if isinstance(prompt, tuple) else prompt
            for cue, prompt in zip(cues, prompts, strict=True)
        ]
