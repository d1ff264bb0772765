"""Between messages and token ids."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trimtab.episodes import Ids, Message, Row, Turn
from trimtab.errors import SettingsError
from trimtab.hashing import digest

_PLAIN_CHAT = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


class ChatCodec:
    """A tokenizer with its chat template. A base model that has none gets a plain one."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, thinking: bool, stop_ids: Iterable[int] = ()
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise SettingsError("The model's tokenizer has no end token, so no reply could end.")
        tokenizer.chat_template = tokenizer.chat_template or _PLAIN_CHAT
        self.tokenizer = tokenizer
        self.end_id: int = tokenizer.eos_token_id
        self.stop_ids = frozenset({self.end_id, *stop_ids})
        self._thinking = thinking
        # The episodes of a group ask for the same prompts over and over.
        self._encode_json = lru_cache(maxsize=4096)(self._encode_chat)

    @cached_property
    def hash(self) -> str:
        """Changes whenever stored ids would no longer be what this codec makes of the messages."""
        return digest([self.tokenizer.get_vocab(), self.tokenizer.chat_template, self._thinking])

    def encode(self, text: str) -> Ids:
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def encode_prompt(self, messages: Sequence[Message]) -> Ids:
        return self._encode_json(json.dumps(messages))

    def encode_reply(self, text: str) -> Ids:
        return (*self.encode(text), self.end_id)

    def decode_reply(self, ids: Ids) -> str:
        spoken = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        # Special tokens stay: some models count their think tags among them.
        return str(self.tokenizer.decode(list(spoken), clean_up_tokenization_spaces=False))

    def row(self, turn: Turn) -> Row:
        """A turn's own ids where it has ours. Text is encoded only when there are none."""
        if turn.tokens and turn.tokens.tokenizer == self.hash:
            return Row.of_turn(turn.tokens.prompt, turn.tokens.reply)
        return Row.of_turn(self.encode_prompt(turn.messages), self.encode_reply(turn.reply))

    def _encode_chat(self, as_json: str) -> Ids:
        messages = json.loads(as_json)
        try:
            return self.encode(self._render(messages))
        except TemplateError:  # Some templates refuse the system role.
            system, first, *rest = messages
            merged = first | {"content": f"{system['content']}\n\n{first['content']}"}
            return self.encode(self._render([merged, *rest]))

    def _render(self, messages: list[Message]) -> str:
        return str(
            self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, enable_thinking=self._thinking
            )
        )
