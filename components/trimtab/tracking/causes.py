"""Finds what went wrong in an episode: tool errors, cut-off or invalid replies, and loops."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, Literal

from pydantic import BaseModel

from trimtab.chat.formats import ToolFormat
from trimtab.chat.tool_calls import as_call
from trimtab.episodes import Episode, Message, StopReason, ToolCall, Turn
from trimtab.images import content_text, images_of, with_images

CauseKind = Literal[
    "tool_error",
    "env_error",
    "agent_error",
    "reply_limit",
    "invalid_format",
    "repeated_action",
    "turn_limit",
    "prompt_limit",
    "void",
    "diverged",
    "wrong_result",
]

CUT_REPLIES = (StopReason.REPLY_LIMIT, StopReason.MAX_TOKENS)
REPEATS = 3
_EXAMPLE_CHARACTERS = 200
_PYDANTIC_AI_RETRY = "Fix the errors and try again."
_ERROR_TEXT = re.compile(
    r"\s*(<(tool_use_)?error>|traceback \(most recent|([\w.]+(?-i:(?=E)))?(error|exception) ?[:(\[]"
    r"|an error occurred|error (code|executing|calling|invoking|running|when|while|in)\b)",
    re.IGNORECASE,
)


class Cause(BaseModel):
    """Something that went wrong in an episode."""

    kind: CauseKind
    tool: str | None = None
    """The tool that failed, or that the agent called just before it crashed."""
    example: str | None = None
    """The error message, why the reply was invalid, or the reply or action at fault."""

    def __str__(self) -> str:
        return f"{self.kind}:{self.tool}" if self.tool else self.kind


class Call(BaseModel):
    """A tool call, with what the tool returned."""

    name: str
    """The tool's name. It is empty if the prompt offered no such tool."""
    arguments: dict[str, Any] | None = None
    result: str | None = None
    """None if no later prompt shows it, as after the call that ends an episode."""
    failed: bool = False


def text_of(message: Message) -> str:
    """Returns a message's text, with a label for each picture.

    OpenAI's API also allows a list of other parts, or no content.
    """
    content = message.get("content") or ""
    if images_of([message]):
        return content_text(content)
    if isinstance(content, list):
        return "\n".join(part.get("text", f"[{part.get('type')}]") for part in content)
    return str(content)


def observation_of(turn: Turn) -> str:
    """Returns a turn's observation, with a label for each picture."""
    return content_text(with_images(turn.observation, turn.images))


def is_error(result: str) -> bool:
    """Says whether a tool's result starts like an error message, or is JSON that reports one."""
    with suppress(ValueError, RecursionError):
        if result.lstrip().startswith("{"):
            fields = json.loads(result)
            is_flagged = any(map(fields.get, ("error", "errors", "is_error", "isError")))
            return is_flagged or fields.get("status") == "error"
    return bool(_ERROR_TEXT.match(result)) or result.endswith(_PYDANTIC_AI_RETRY)


def calls_of(episode: Episode, index: int) -> list[Call]:
    """Returns the tool calls of an episode's turn, with the results that later prompts show."""
    turn, later = episode.turns[index], episode.turns[index + 1 :]
    if not (calls := ToolFormat().parse(turn.reply, turn.tools).calls if turn.tools else ()):
        return []
    offered = {tool.get("function", tool).get("name") for tool in turn.tools}
    # An agent may make other requests between a call and the one that holds its result.
    results = next(filter(None, (_results_in(each.messages, calls) for each in later)), [])
    if not results and later and len(calls) == 1 and _is_answered_as_text(turn, later[0]):
        results = [observation_of(later[0])]
    # A turn gets its actions once they have run, so this one's only call raised.
    has_raised = episode.stop_reason is StopReason.ERROR and not later and not turn.actions
    if has_raised and len(calls) == 1:
        results = [episode.error]
    return [
        Call(
            name=call.name if call.name in offered else "",
            arguments=dict(call.arguments),
            result=result,
            failed=result is not None and (has_raised or is_error(result)),
        )
        for call, result in zip(calls, results or [None] * len(calls), strict=True)
    ]


def _is_answered_as_text(turn: Turn, following: Turn) -> bool:
    """Says whether the next prompt adds only the reply and a user's message to this one."""
    added = [message.get("role") for message in following.messages[len(turn.messages) :]]
    return added == ["assistant", "user"] and following.messages[:-2] == turn.messages


def _results_in(messages: Sequence[Message], calls: Sequence[ToolCall]) -> list[str | None]:
    """Returns the results of these calls, if they are the latest calls in the messages."""
    at = max((at for at, each in enumerate(messages) if each.get("tool_calls")), default=None)
    if at is None:
        return []
    listed = messages[at]["tool_calls"]
    with suppress(ValueError):
        if [as_call(each.get("function")) for each in listed] == list(calls):
            answers = [each for each in messages[at + 1 :] if each.get("role") == "tool"]
            by_id = {each.get("tool_call_id"): text_of(each) for each in answers}
            if len(by_id) < len(answers):  # The ids are missing, so the order decides.
                return [*map(text_of, answers), *[None] * len(calls)][: len(calls)]
            return [by_id.get(each.get("id")) for each in listed]
    return []


def find_causes(episode: Episode, calls: Sequence[Sequence[Call]]) -> list[Cause]:
    """Returns each thing that went wrong, once. An episode that failed has at least one.

    Args:
        episode: The episode, which may have succeeded all the same.
        calls: The tool calls of each of its turns.
    """
    found: dict[str, Cause] = {}
    for cause in _causes_in_turns(episode, calls):
        found.setdefault(str(cause), cause)
    causes, stop = list(found.values()), episode.stop_reason
    has_tool_raised = bool(calls) and any(call.failed for call in calls[-1])
    if episode.error and not has_tool_raised:
        causes.insert(0, _cause_of_error(episode, calls[-1] if calls else ()))
    # Most faults end in the turn limit, so it is a cause only if there is no other.
    is_cut = stop in (StopReason.PROMPT_LIMIT, StopReason.VOID, StopReason.DIVERGED)
    if not episode.success and (is_cut or (stop is StopReason.TURN_LIMIT and not causes)):
        causes.append(Cause(kind=stop.value))  # type: ignore[arg-type]
    return causes if causes or episode.success else [Cause(kind="wrong_result")]


def _cause_of_error(episode: Episode, last_calls: Sequence[Call]) -> Cause:
    example = _start(episode.error or "")
    if episode.stop_reason is StopReason.ERROR:
        return Cause(kind="env_error", example=example)
    # In most frameworks, a tool that raises ends the agent.
    tools = {call.name for call in last_calls}
    is_clear = len(tools) == 1 and episode.turns[-1].valid
    return Cause(kind="agent_error", tool=tools.pop() if is_clear else None, example=example)


def _causes_in_turns(episode: Episode, calls: Sequence[Sequence[Call]]) -> Iterator[Cause]:
    outcomes = [*map(observation_of, episode.turns[1:]), None]
    tried: Counter[tuple[tuple[str, ...], str | None]] = Counter()
    for turn, own_calls, outcome in zip(episode.turns, calls, outcomes, strict=False):
        was_run = bool(turn.actions) or outcome is not None or not episode.error
        failed = [call for call in own_calls if call.failed]
        if turn.stop_reason in CUT_REPLIES:
            yield Cause(kind="reply_limit", example=_end(turn.reply))
        elif was_run and not turn.valid:
            yield Cause(kind="invalid_format", example=_start(turn.invalid_reason or turn.reply))
        elif failed:
            for call in failed:
                yield Cause(kind="tool_error", tool=call.name, example=_start(call.result or ""))
        elif outcome and outcome != observation_of(turn) and not own_calls and is_error(outcome):
            yield Cause(kind="tool_error", example=_start(outcome))
        elif turn.actions:
            # The last turn's outcome is not recorded, so it is taken to repeat the one before.
            key = turn.actions, observation_of(turn) if outcome is None else outcome
            tried[key] += 1
            if tried[key] == REPEATS:
                yield Cause(kind="repeated_action", example=_start(", ".join(turn.actions)))


def _start(text: str) -> str:
    return text if len(text) <= _EXAMPLE_CHARACTERS else f"{text[:_EXAMPLE_CHARACTERS]}…"


def _end(text: str) -> str:
    return text if len(text) <= _EXAMPLE_CHARACTERS else f"…{text[-_EXAMPLE_CHARACTERS:]}"
