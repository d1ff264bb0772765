"""Keeps text from becoming the control tokens that give a conversation its structure.

Before a template sees a message, each control token that its text spells is broken by markers. The
rendered prompt is then tokenized piece by piece, so only the template can write such a token.
transformers' `sanitize_control_tokens` uses the same two functions. It leaves the keys of a call's
arguments unmarked, and cannot keep the think tags of an earlier reply, so it is not used whole.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar, cast

from transformers import PreTrainedTokenizerBase
from transformers.utils.chat_template_utils import encode_marked_chat, mark_control_tokens

from trimtab.chat.formats import TAGS
from trimtab.episodes import Ids, Message

T = TypeVar("T")

# A reply is written with these tags, and a system message may ask for them.
_REPLY_TAGS = {*TAGS, "<tool_call>", "</tool_call>"}
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class ControlTokens:
    """Finds a tokenizer's control tokens, and encodes text in which they are escaped.

    They are its special tokens, and its added tokens that are shaped like `<|this|>` or are tags
    that the chat template writes.

    Args:
        tokenizer: The tokenizer, with its chat template.
        stop_ids: The tokens that end a reply or stand for a picture, which are control tokens too.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop_ids: Iterable[int]) -> None:
        self._tokenizer = tokenizer
        # A template that names either tag of a pair makes both control tokens.
        source, stops = str(tokenizer.chat_template).replace("</", "<"), set(stop_ids)
        listed = set(tokenizer.chat_control_tokens or ())
        self.ids: dict[str, int] = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.special
            or number in stops
            or token.content in listed
            or _BARRED.fullmatch(token.content)
            or (_BRACKETED.fullmatch(token.content) and token.content.replace("</", "<") in source)
        }
        self.pattern = re.compile(_any_of(self.ids))
        self._in_text = _first_characters(self.ids)
        self.barred_in_reply = sorted(self.ids.keys() - _REPLY_TAGS)
        self._in_reply = _first_characters(self.barred_in_reply)

    def escape(self, value: T) -> T:
        """Escapes every control token in a text, or in the keys and values of JSON data."""
        escaped: Any = value
        if isinstance(value, str):
            escaped = mark_control_tokens(value, self._in_text)
        elif isinstance(value, Mapping):
            escaped = {self.escape(key): self.escape(each) for key, each in value.items()}
        elif isinstance(value, list | tuple):
            escaped = [self.escape(each) for each in value]
        return cast(T, escaped)

    def escape_reply(self, text: str) -> str:
        """Escapes every control token but the tags of reasoning, actions and calls."""
        return str(mark_control_tokens(text, self._in_reply))

    def escape_message(self, message: Message) -> Message:
        """Escapes all of a message. Only the system and the assistant keep the tags of a reply."""
        escape = self.escape_reply if message["role"] in ("system", "assistant") else self.escape
        return self.escape(message | {"content": ""}) | {"content": escape(message["content"])}

    def encode(self, text: str) -> Ids:
        """Encodes text in which the control tokens that were not escaped are meant as such."""
        return tuple(encode_marked_chat(self._tokenizer, text))


def _any_of(tokens: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)"


def _first_characters(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each token, so that no template finds the whole of it."""
    listed = list(tokens)
    # Testing one character first is much faster than trying a thousand tokens at each position.
    first = re.escape("".join(sorted({token[0] for token in listed})))
    return re.compile(f"[{first}](?<=(?={_any_of(listed)}).)" if listed else "(?!)", re.DOTALL)
