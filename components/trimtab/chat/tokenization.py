"""Converts between messages and token ids."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile

from transformers import PreTrainedTokenizerBase

from trimtab.chat.arguments import Tools
from trimtab.chat.formats import ToolFormat
from trimtab.chat.markup import first_code_block, split_reasoning
from trimtab.chat.settings import PromptSettings
from trimtab.chat.templates import ChatTemplate
from trimtab.chat.tool_calls import write_calls
from trimtab.episodes import Ids, Message, Row, Tokens, ToolCall, Turn
from trimtab.errors import SettingsError
from trimtab.utils.hashing import digest

_MAX_RESULT_TOKENS = 256


class ChatTokenizer:
    """Combines a Hugging Face tokenizer with its chat template, for one reply format.

    Args:
        tokenizer: The model's tokenizer.
        prompt: The `prompt` section, which gives the reply format and whether to think.
        stop_ids: The tokens that end a reply, besides the tokenizer's EOS token.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt: PromptSettings,
        stop_ids: Iterable[int] = (),
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise SettingsError("The model's tokenizer has no end token, so no reply could end.")
        self.tokenizer = tokenizer
        self.end_id: int = tokenizer.eos_token_id
        self.stop_ids = frozenset({self.end_id, *stop_ids})
        self._format, self._thinking = prompt.format, prompt.thinking
        ends = {self._decode([each]) for each in self.stop_ids} - {""}
        self.template = ChatTemplate(tokenizer, prompt.thinking, ends)
        # The episodes of a group ask for the same prompts over and over.
        self._encode_json = lru_cache(maxsize=1024)(self._encode_chat)

    @cached_property
    def hash(self) -> str:
        """A hash that changes whenever the same messages would encode to other ids."""
        tokenizer = self.tokenizer
        return digest(
            [tokenizer.get_vocab(), tokenizer.chat_template, self._thinking, self._format]
        )

    def encode(self, text: str) -> Ids:
        """Encodes plain text, without adding special tokens."""
        return tuple(self.tokenizer.encode(text, add_special_tokens=False))

    def encode_prompt(self, messages: Sequence[Message], tools: Tools = ()) -> Ids:
        """Encodes a conversation as the prompt for the next reply."""
        return self._encode_json(json.dumps([messages, tools]))

    def encode_reply(self, text: str) -> Ids:
        """Encodes a reply as the model would have sampled it, with any EOS token."""
        if self._format == "tools" and (parsed := ToolFormat().parse(text)).calls:
            text = self.template.write_calls(parsed.content, parsed.calls)
        if self._prefill:
            reasoning, rest = split_reasoning(text)
            reasoning = reasoning.lstrip().removeprefix("<think>").lstrip("\n")
            text = (reasoning + rest) if reasoning else f"\n</think>\n\n{rest}"
        ids = self.encode(text)
        return ids if self._format == "code" and first_code_block(text) else (*ids, self.end_id)

    def decode_reply(self, ids: Ids) -> str:
        """Decodes a sampled reply, without its stop token."""
        return self._prefill + self._decode(ids[:-1] if ids and ids[-1] in self.stop_ids else ids)

    def call_opening(self, name: str | None) -> Ids:
        """Returns the ids that, appended to a prompt, force the reply to be a tool call.

        Args:
            name: The tool to call, or None to leave the choice to the model.
        """
        # What two different calls have in common ends where the model would end a token too.
        calls = ToolCall(name or "ask", {"word": "ice"}), ToolCall(name or "look", {})
        first, second = (self.encode_reply(write_calls("", [call])) for call in calls)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))
        return tuple(token for token, _ in shared)

    @property
    def stops_at_code(self) -> bool:
        """Whether a reply ends with its first Python block."""
        return self._format == "code"

    def closes_code(self, reply: Sequence[int]) -> bool:
        """Says whether the last token closes a Python block."""
        return "`" in self._decode(reply[-1:]) and bool(first_code_block(self._decode(reply)))

    def tokens_for(self, messages: Sequence[Message], tools: Tools, reply: str) -> Tokens:
        """Encodes a prompt and a reply that the model did not sample. Its log-probs are 0."""
        ids = self.encode_reply(reply)
        return Tokens(self.hash, self.encode_prompt(messages, tools), ids, (0.0,) * len(ids))

    def row(self, turn: Turn) -> Row:
        """Builds a training row from the turn's ids, or from its text if they do not fit."""
        tokens = turn.tokens
        if not tokens or tokens.tokenizer != self.hash:
            tokens = self.tokens_for(turn.messages, turn.tools, turn.reply)
        return Row.of_turn(tokens.prompt, tokens.reply)

    @property
    def _prefill(self) -> str:
        """The start of the reply that the prompt holds. In tags, the model samples all of it."""
        return self.template.prefill if self._format == "tools" and self._thinking else ""

    @property
    def prompt_ending(self) -> tuple[str, str]:
        """The text to remove from the end of the template's prompt, and the text to append."""
        prefill = self.template.prefill
        if not prefill or (self._thinking and self._format != "tags"):
            return "", ""
        return (prefill, "") if self._thinking else ("", "\n</think>\n\n")

    def _render(self, messages: list[Message], tools: Tools) -> str:
        cut, added = self.prompt_ending
        return self.template.render(messages, tools).removesuffix(cut) + added

    def _decode(self, ids: Sequence[int]) -> str:
        # Special tokens stay: some models count their think tags among them.
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _encode_chat(self, as_json: str) -> Ids:
        messages, tools = json.loads(as_json)
        roles = [message["role"] for message in messages]
        if self._format != "code" or "assistant" not in roles:
            return self.encode(self._render(messages, tools))
        # The code format is one continuous reply, with each result written into it.
        first = roles.index("assistant")
        ids = self.encode_prompt(messages[:first])
        for message in messages[first:]:
            piece = self.encode(message["content"])
            if message["role"] != "assistant":
                ids += self.encode("\n")
                piece = piece[:_MAX_RESULT_TOKENS] + self.encode("\n")
            ids += piece
        return ids
