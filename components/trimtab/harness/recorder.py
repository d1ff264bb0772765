"""Answers the calls of one episode, and records each reply as a turn."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from trimtab.episodes import Message, StopReason, Turn
from trimtab.errors import EpisodeError
from trimtab.images import images_of
from trimtab.rollout.episode import EpisodeState
from trimtab.rollout.settings import RolloutSettings
from trimtab.rollout.source import ActorRequest
from trimtab.serving.app import Session
from trimtab.serving.chat_model import TEMPLATE_ERROR, ChatModel, Sample, to_completion
from trimtab.serving.protocol import (
    CONTEXT_EXCEEDED,
    INVALID_IMAGE,
    UNSUPPORTED,
    ApiError,
    ChatRequest,
    Choice,
    Completion,
)
from trimtab.serving.relay import RELAY_ERROR, Relay
from trimtab.utils.hashing import derive_seed, digest, digest_text

_ACTOR_ERROR = "model_error"
_NOT_THE_POLICYS_FAULT = (UNSUPPORTED, INVALID_IMAGE, TEMPLATE_ERROR, RELAY_ERROR, _ACTOR_ERROR)


@dataclass(eq=False)
class _Call:
    request: ChatRequest
    seed: int
    answers_before: int
    """How many answers the agent had received. Parallel calls have the same number."""
    answer: asyncio.Task[Completion] = field(init=False)
    samples: Sequence[Sample] = ()
    is_delivered: bool = False


class EpisodeRecorder(Session):
    """The session of one episode's key.

    Args:
        model: Answers the calls.
        forward: The servers for the models that are not trained.
        state: The episode's seeds.
        limits: The limits on turns and actions.
        notify: Gets messages for the user.
        abort: Gets an exception of the actor, which ends the whole rollout.
    """

    def __init__(
        self,
        model: ChatModel,
        forward: Mapping[str, Relay],
        state: EpisodeState,
        limits: RolloutSettings,
        notify: Callable[[str], None],
        abort: Callable[[Exception], None],
    ) -> None:
        super().__init__(model, "policy", forward)
        self._state, self._limits, self._notify, self._abort = state, limits, notify, abort
        self._calls: list[_Call] = []
        self._latest: dict[str, _Call] = {}
        self._repeats = Counter[str]()
        self._is_running = True
        self.last_active = time.monotonic()
        self.limit: StopReason | None = None
        """Why the latest call got no reply, if a limit or the actor ended the episode."""
        self.refusal: ApiError | None = None
        """The latest error, unless a call has been accepted since."""

    @property
    def is_waiting(self) -> bool:
        """Whether the agent waits for a reply."""
        return any(not call.answer.done() for call in self._calls)

    @property
    def has_outside_fault(self) -> bool:
        """Whether the latest call failed through no fault of the policy."""
        return self.refusal is not None and self.refusal.code in _NOT_THE_POLICYS_FAULT

    def seconds_without_call(self) -> float:
        return 0.0 if self.is_waiting else time.monotonic() - self.last_active

    async def start(self, request: ChatRequest, is_retry: bool) -> asyncio.Task[Completion]:
        await self.model.check(request)
        if not self._is_running:
            raise ApiError(
                "The episode of this key has ended. To call a model from a check, name that model "
                "in env.forward.",
                "invalid_api_key",
                401,
            )
        key = digest({name: value for name, value in request if name != "sampling"})
        if is_retry and key in self._latest:
            return self._latest[key].answer
        self._check_limits()
        if request.sampling:
            self._notify(
                f"The agent sets {', '.join(sorted(request.sampling))}. Trimtab samples by its own "
                "settings instead, such as rollout.temperature, so that episodes can differ."
            )
        self._repeats[key] += 1
        seed = derive_seed(self._state.seed, self._state.index, key, self._repeats[key])
        call = _Call(request, seed, sum(each.is_delivered for each in self._calls))
        call.answer = asyncio.create_task(self._answer(call))
        self._calls.append(call)
        self._latest[key], self.limit, self.refusal = call, None, None
        return call.answer

    def on_delivery(self, answer: asyncio.Task[Completion]) -> None:
        for call in self._calls:
            call.is_delivered |= call.answer is answer and self._is_running

    def on_refusal(self, error: ApiError) -> None:
        if not self._is_running:
            return
        self.refusal = error
        if error.code == CONTEXT_EXCEEDED:
            self.limit = self.limit or StopReason.PROMPT_LIMIT
        if self.has_outside_fault:
            self._notify(f"A call of the agent was refused. {error}")

    async def finish(self) -> tuple[Turn, ...]:
        """Ends the episode, and returns its turns once every sampled reply is in."""
        self._is_running = False
        await asyncio.gather(*(call.answer for call in self._calls), return_exceptions=True)
        calls = sorted(self._calls, key=lambda call: (call.answers_before, call.seed))
        if any(call.samples and not call.is_delivered for call in calls):
            self._notify(
                "The agent did not wait for some of its calls, or its client timed out. Their "
                "replies are not trained on, and count as tokens_dropped_unused."
            )
        turns = [
            _to_turn(sample, call.is_delivered and is_used, self._limits)
            for index, call in enumerate(calls)
            for sample, is_used in zip(call.samples, _used(call, calls[index + 1 :]), strict=True)
        ]
        # The last turn carries the reward, so it must be one that is trained.
        if trained := [index for index, turn in enumerate(turns) if turn.train]:
            turns.append(turns.pop(trained[-1]))
        return tuple(turns)

    def _check_limits(self) -> None:
        samples = [sample for call in self._calls for sample in call.samples[:1]]
        actions = sum(len(sample.choice.calls) or 1 for sample in samples)
        for name, used in (("max_turns", len(self._calls)), ("max_actions", actions)):
            if (limit := getattr(self._limits, name)) and used >= limit:
                self.limit = StopReason.TURN_LIMIT
                raise ApiError(f"The episode has reached rollout.{name}: {limit}.", "turn_limit")

    async def _answer(self, call: _Call) -> Completion:
        try:
            results = await self.model.sample(call.request, call.seed, self._state.seed)
        except Exception as error:
            self._abort(error)
            raise ApiError("The rollout has failed.", _ACTOR_ERROR) from error
        finally:
            self.last_active = time.monotonic()
        call.samples = [result for result in results if isinstance(result, Sample)]
        for result in results:
            if result is StopReason.PROMPT_LIMIT:
                raise self.model.overflow()
            if isinstance(result, StopReason):
                self.limit = result
                raise ApiError(f"The episode has ended ({result}).", "episode_ended")
            if isinstance(result, EpisodeError):
                raise ApiError(f"The model gave no reply: {result}.", _ACTOR_ERROR)
        return to_completion(call.samples)


def _used(call: _Call, later: Sequence[_Call]) -> list[bool]:
    """Of a call's `n` replies, those count that a later request continues, or else all."""
    if len(call.samples) < 2:
        return [True] * len(call.samples)
    known = Counter(map(_message_key, call.request.messages))
    added = [Counter(map(_message_key, each.request.messages)) - known for each in later]
    continued = [any(_choice_key(each.choice) in new for new in added) for each in call.samples]
    return continued if any(continued) else [True] * len(continued)


def _message_key(message: Message) -> str:
    """Hashes a message without its reasoning and call ids."""
    calls = [call["function"] for call in message.get("tool_calls", ())]
    content = message["content"]
    return digest(
        [message["role"], content.strip() if isinstance(content, str) else content, calls]
    )


def _state_key(request: ActorRequest) -> str:
    """Hashes a request, without the text that the model wrote beside its calls."""
    keys = []
    for message in request.messages:
        content = "" if message.get("tool_calls") else message["content"]
        if message["role"] == "tool" and isinstance(content, str):
            content = digest_text(content)
        keys.append(_message_key(message | {"content": content}))
    return digest([keys, request.tools])


def _choice_key(choice: Choice) -> str:
    return digest(["assistant", choice.content.strip(), list(map(vars, choice.calls.values()))])


def _to_turn(sample: Sample, train: bool, limits: RolloutSettings) -> Turn:
    request, reply, choice = sample.request, sample.reply, sample.choice
    stop_reason = reply.stop_reason
    if choice.is_cut and reply.tokens and len(reply.tokens.reply) < limits.max_reply_tokens:
        stop_reason = StopReason.MAX_TOKENS
    return Turn(
        messages=request.messages,
        observation="\n".join(request.new_inputs),
        state_key=_state_key(request),
        reply=reply.text,
        actions=tuple(map(str, choice.calls.values())) or (choice.content,),
        rewards={},
        valid=not sample.invalid_reason,
        invalid_reason=sample.invalid_reason,
        stop_reason=stop_reason,
        tokens=reply.tokens,
        policy_version=reply.policy_version,
        train=train,
        tools=request.tools,
        images=tuple(images_of(request.new_messages)),
    )
