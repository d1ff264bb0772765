"""Constrains sampling, so that even an untrained model replies with an admissible action."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from trimtab.chat.formats import ReplyFormat
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.episodes import Ids

TokenSet = NDArray[np.int64]
_PLACEHOLDER = "\0"


@dataclass(frozen=True)
class Grammar:
    """Allows a fixed opening, up to `free_tokens` tokens from `prose`, and then one ending."""

    opening: Ids
    prose: TokenSet
    free_tokens: int
    endings: tuple[Ids, ...]

    def allowed_after(self, reply: Sequence[int]) -> TokenSet:
        """Returns the sorted ids of the tokens that may follow the reply so far."""
        if len(reply) < len(self.opening):
            return np.array([self.opening[len(reply)]])
        rest = tuple(reply[len(self.opening) :])
        starts = sorted({ending[0] for ending in self.endings})
        closed_at = next((index for index, token in enumerate(rest) if token in starts), None)
        if closed_at is None:
            return (
                np.union1d(self.prose, starts) if len(rest) < self.free_tokens else np.array(starts)
            )
        written = rest[closed_at:]
        matching = (ending for ending in self.endings if ending[: len(written)] == written)
        return np.array(sorted({ending[len(written)] for ending in matching}))


class Grammars:
    """Builds and caches the grammar for each list of admissible actions."""

    def __init__(
        self, chat_tokenizer: ChatTokenizer, reply_format: ReplyFormat, think_tokens: int
    ) -> None:
        self._chat_tokenizer = chat_tokenizer
        self._format = reply_format
        has_reasoning = _PLACEHOLDER in reply_format.write("", _PLACEHOLDER)
        self._think_tokens = think_tokens if has_reasoning else 0
        self._cache: dict[tuple[str, ...], Grammar] = {}

    def __call__(self, actions: tuple[str, ...]) -> Grammar:
        if actions not in self._cache:
            self._cache[actions] = self._build(actions)
        return self._cache[actions]

    def _build(self, actions: tuple[str, ...]) -> Grammar:
        if not self._think_tokens:  # Replies are encoded whole, to get their usual tokens.
            replies = (
                self._chat_tokenizer.encode_reply(self._format.write(each)) for each in actions
            )
            return Grammar((), np.array([], dtype=np.int64), 0, tuple(replies))
        halves = [
            self._format.write(action, _PLACEHOLDER).split(_PLACEHOLDER) for action in actions
        ]
        endings = tuple(self._chat_tokenizer.encode_reply(ending) for _, ending in halves)
        return Grammar(
            self._chat_tokenizer.encode(halves[0][0]), self._prose, self._think_tokens, endings
        )

    @cached_property
    def _prose(self) -> TokenSet:
        """The tokens that can neither start a tag nor end the reply."""
        tokenizer = self._chat_tokenizer.tokenizer
        texts = tokenizer.batch_decode([[token] for token in range(len(tokenizer))])
        barred = {*tokenizer.all_special_ids, *self._chat_tokenizer.stop_ids}
        return np.array(
            [token for token, text in enumerate(texts) if "<" not in text and token not in barred]
        )
