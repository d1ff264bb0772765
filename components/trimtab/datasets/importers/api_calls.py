"""Joins the API calls of a log, in which conversations may be interleaved, into conversations."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, replace

from trimtab.datasets.importers.layouts import MAX_MESSAGES, LoggedRecord
from trimtab.datasets.importers.messages import LoggedMessage
from trimtab.datasets.records import RecordError
from trimtab.utils.hashing import derive_seed


@dataclass(frozen=True, slots=True)
class _Links:
    """Holds the hashes by which a call is linked to others, so that its text need not be kept."""

    index: int
    continues: int
    """Its session, its previous response's id, or its request's messages up to the last reply."""
    by_history: int
    by_id: int


def group_calls(calls: Iterable[tuple[int, LoggedRecord]]) -> dict[int, list[int]]:
    """Returns, for the index of each call, the indices of its conversation's calls, in order.

    Calls with a session id belong together. Any other call continues the one whose id it names, or
    whose request and response its own request repeats. A call is continued at most once, so a
    retry or a branch starts a conversation of its own.

    Args:
        calls: The API calls of a file, in any order, each with its index in the file.
    """
    sessions = defaultdict[int, list[int]](list)
    links = []
    for index, call in calls:
        if call.session:
            sessions[derive_seed(call.session)].append(index)
        else:
            links.append(_links_of(index, call))
    conversations = [*sessions.values(), *_follow(links)]
    return {index: conversation for conversation in conversations for index in conversation}


def _links_of(index: int, call: LoggedRecord) -> _Links:
    history = call.chat[: call.request_length]
    while history and history[-1].role != "assistant":
        history.pop()
    previous = call.previous_response_id
    continues = derive_seed(previous) if previous else _hash_history(history)
    by_id = derive_seed(call.response_id or [index])
    return _Links(index, continues, _hash_history(call.chat), by_id)


def _hash_history(chat: list[LoggedMessage]) -> int:
    """Leaves out what agents change when they send a history back: reasoning and system text."""
    said = [
        [each.role, each.text.strip(), [[made.name, made.arguments] for _, made in each.calls]]
        for each in chat
        if each.role != "system"
    ]
    return derive_seed(said)


def _follow(links: list[_Links]) -> list[list[int]]:
    ends = defaultdict[int, deque[int]](deque)
    for each in links:
        ends[each.by_history].append(each.index)
        ends[each.by_id].append(each.index)
    following: dict[int, int] = {}
    for each in links:
        candidates = ends.get(each.continues, deque())
        while candidates and candidates[0] in following:
            candidates.popleft()
        if candidates:
            following[candidates[0]] = each.index
    continuing = set(following.values())
    conversations = [[each.index] for each in links if each.index not in continuing]
    for conversation in conversations:
        while conversation[-1] in following:
            conversation.append(following[conversation[-1]])
    return conversations


def restore_history(call: LoggedRecord, earlier: Iterable[LoggedRecord]) -> LoggedRecord:
    """Puts the messages that the server kept for a `previous_response_id` before a call's own."""
    if not (wanted := call.previous_response_id):
        return call
    previous = next((each for each in earlier if each.response_id == wanted), None)
    if previous is None:
        raise RecordError(f"missing_history: it continues {wanted!r:.80}, which is not before it")
    if len(previous.chat) + len(call.chat) > MAX_MESSAGES:
        raise RecordError(f"too_large: over {MAX_MESSAGES} messages")
    sent = len(previous.chat) + call.request_length
    return replace(call, chat=previous.chat + call.chat, request_length=sent)
