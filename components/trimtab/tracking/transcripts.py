"""Reduces an episode's prompts to a transcript, in which everything is said once.

A prompt repeats earlier messages, replies and tool results. It need not continue the previous
turn's, since an agent may ask the model something else in between.
"""

import json
from collections.abc import Iterator, Sequence

from trimtab.episodes import Message
from trimtab.tracking.causes import text_of
from trimtab.tracking.stored_episodes import StoredEpisode, StoredTurn


def new_messages(episode: StoredEpisode) -> Iterator[list[Message]]:
    """Yields, for each turn, the messages that no earlier prompt, reply or call has shown."""
    seen: set[tuple[str, str]] = set()
    for index, turn in enumerate(episode.turns):
        messages, earlier = turn.messages, episode.turns[:index]
        said = [(message["role"], text_with_calls(message)) for message in messages]
        # The last message is what the model replies to, even if it has read the same before.
        yield [
            message
            for at, message in enumerate(messages)
            if (said[at] not in seen or at == len(messages) - 1) and not _echoes(message, earlier)
        ]
        seen.update(said)


def text_with_calls(message: Message) -> str:
    """Returns a message's text, followed by its tool calls."""
    calls = message.get("tool_calls") or ()
    lines = [
        text_of(message),
        *(json.dumps(each["function"], ensure_ascii=False) for each in calls),
    ]
    return "\n".join(filter(None, lines))


def _echoes(message: Message, earlier: Sequence[StoredTurn]) -> bool:
    """Says whether a message holds an earlier turn's reply, or the result of one of its calls."""
    text = text_of(message)
    if message["role"] == "tool":
        return any(text == call.result for turn in reversed(earlier) for call in turn.calls)
    # Clients remove the reasoning and the calls from a reply's text.
    replies = (turn.reply or "" for turn in reversed(earlier))
    return message["role"] == "assistant" and any(text.strip() in reply for reply in replies)
