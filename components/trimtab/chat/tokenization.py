"""Converts between messages and token ids."""

import json
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, takewhile

from transformers import PreTrainedTokenizerBase

from trimtab.chat.arguments import Tools
from trimtab.chat.conversations import normalize
from trimtab.chat.formats import ToolFormat, split_tool_reply
from trimtab.chat.image_processor import ImageProcessor
from trimtab.chat.markup import first_code_block
from trimtab.chat.response_templates import read_reply
from trimtab.chat.settings import PromptSettings
from trimtab.chat.templates import ChatTemplate
from trimtab.chat.tool_calls import write_calls
from trimtab.episodes import Ids, Message, Row, Tokens, ToolCall, Turn
from trimtab.errors import EpisodeError, SettingsError
from trimtab.images import Image, images_of
from trimtab.utils.hashing import digest

_MAX_RESULT_TOKENS = 256
_CHUNK_CHARACTERS = 2**16
_ENCODING_VERSION = 2  # Raise it when the same tokenizer starts to give other ids for a turn.


class ChatTokenizer:
    """Combines a Hugging Face tokenizer with its chat template, for one reply format.

    Args:
        tokenizer: The model's tokenizer.
        prompt: The `prompt` section, which gives the reply format and whether to think.
        stop_ids: The tokens that end a reply, besides the tokenizer's EOS token and the tokens
            with which the template ends one.
        image_processor: The model's processor, if it takes pictures.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt: PromptSettings,
        stop_ids: Iterable[int] = (),
        image_processor: ImageProcessor | None = None,
    ) -> None:
        if tokenizer.eos_token_id is None:
            raise SettingsError("The model's tokenizer has no end token, so no reply could end.")
        self.tokenizer, self.image_processor = tokenizer, image_processor
        declared = {tokenizer.eos_token_id, *stop_ids}
        image_token = image_processor.placeholder if image_processor else ""
        self.template = template = ChatTemplate(tokenizer, prompt.thinking, declared, image_token)
        self._format, self._thinking = prompt.format, prompt.thinking
        self._has_history = prompt.history == "all" and prompt.format != "code"
        self._control_tokens, self.end_id = template.control_tokens, template.end_id
        call_ends = [template.call_end_id] if prompt.format == "tools" else []
        self.stop_ids = frozenset({*declared, self.end_id, *call_ends})
        # The episodes of a group ask for the same prompts over and over.
        self._encode_json = lru_cache(maxsize=1024)(self._encode_chat)

    def for_prompt(self, prompt: PromptSettings) -> "ChatTokenizer":
        """Returns the same model's tokenizer for another reply format, with these stop tokens."""
        other = ChatTokenizer(self.tokenizer, prompt, self.stop_ids, self.image_processor)
        other.check()
        return other

    def check(self) -> None:
        """Raises a SettingsError if the template cannot show the prompts of this reply format."""
        self.template.check(self._has_history)
        if self._format == "tools":
            try:
                self.call_opening(None)
            except EpisodeError as error:
                raise SettingsError(f"The model cannot call tools, since {error}.") from error

    @cached_property
    def hash(self) -> str:
        """A hash that changes whenever the same messages would encode to other ids."""
        vocabulary, template = self.tokenizer.get_vocab(), self.tokenizer.chat_template
        parts = [vocabulary, template, self._thinking, self._format, _ENCODING_VERSION]
        return digest([*parts, self.image_processor.hash] if self.image_processor else parts)

    def encode(self, text: str) -> Ids:
        """Encodes text as it is. A control token that it spells becomes that token."""
        return self._control_tokens.encode(text)

    def encode_prompt(self, messages: Sequence[Message], tools: Tools = ()) -> Ids:
        """Encodes a conversation as the prompt for the next reply.

        Text in the messages and the tools stays text, even where it spells a control token. A
        picture becomes the processor's tokens for it, with an `ImageToken` for each slot.

        Raises:
            EpisodeError: The chat template cannot show this conversation, or the model cannot take
                its pictures.
        """
        images = self._images_in(messages)
        ids = self._encode_json(_as_json(messages, tools))
        return self.image_processor.expand(ids, images) if self.image_processor else ids

    def encode_prompt_within(
        self, messages: Sequence[Message], tools: Tools, max_tokens: int
    ) -> Ids | None:
        """Works like `encode_prompt`, but returns None for a prompt of more than `max_tokens`.

        A prompt that is far too long is refused without tokenizing all of it.
        """
        if self._estimate_long_prompt(messages, tools, max_tokens):
            return None
        prompt = self.encode_prompt(messages, tools)
        return prompt if len(prompt) <= max_tokens else None

    def count_prompt(self, messages: Sequence[Message], tools: Tools, max_tokens: int) -> int:
        """Returns a prompt's length. Far over `max_tokens`, it is an estimate from the start."""
        estimate = self._estimate_long_prompt(messages, tools, max_tokens)
        return estimate or len(self.encode_prompt(messages, tools))

    def is_far_longer(self, text: str, max_tokens: int) -> bool:
        """Says whether a text has over twice `max_tokens`, and stops tokenizing once it knows."""
        return self._estimate_long_text(text, max_tokens) is not None

    def encode_reply(self, text: str, tools: Tools = ()) -> Ids:
        """Encodes a reply as the model would have sampled it, with any end token.

        Args:
            text: The reply, as a `Turn` stores it.
            tools: The schemas that give the arguments of its calls their types.

        Raises:
            EpisodeError: The model's syntax cannot express the reply's calls.
        """
        tokens, text, suffix = self._control_tokens, _checked(text), self.template.reply_suffix
        if self._format == "code" and first_code_block(text):
            return self.encode(tokens.escape_reply(text))
        if self._format != "tools":
            return (*self.encode(tokens.escape_reply(text) + suffix), self.end_id)
        parsed = ToolFormat().parse(text, tools)
        if not parsed.calls:
            text, channels = tokens.escape_reply(text), self.template.channels
            text = channels.write(text, "") if channels else text
            return (*self._encode_after_prefill(text + suffix), self.end_id)
        calls = [ToolCall(**tokens.escape(vars(call))) for call in parsed.calls]
        written = self.template.write_calls(tokens.escape_reply(parsed.content), calls)
        ids = (*self._encode_after_prefill(written), self.template.call_end_id)
        # A template may leave out a second call, and an argument may hold the tag that closes it.
        read = ToolFormat().parse(self.decode_reply(ids[:-1]), tools).calls
        if len(read) != len(calls) or not all(map(self._is_same_call, parsed.calls, read)):
            raise EpisodeError(
                "the chat template cannot write these calls so that they read back: "
                f"{', '.join(map(str, parsed.calls)):.200}"
            )
        return ids

    def decode_reply(self, ids: Ids) -> str:
        """Decodes a sampled reply, without its stop token, into the text that a `Turn` stores."""
        ids = ids[:-1] if ids and ids[-1] in self.stop_ids else ids
        text = self._prefill + self._decode(ids).removesuffix(self.template.reply_suffix)
        if self._format != "tools" or not (response_template := self.template.response_template):
            return text
        if (read := read_reply(ids, response_template, self.tokenizer, self._prefill)) is not None:
            return read
        # The parser knows the channels' tokens. For other syntaxes, an open tag marks the failure.
        return text if self.template.channels else f"{text}<tool_call>"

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
        ids = self.encode_reply(reply, tools)
        return Tokens(self.hash, self.encode_prompt(messages, tools), ids, (0.0,) * len(ids))

    def row(self, turn: Turn) -> Row:
        """Builds a training row from the turn's ids, or from its text if they do not fit."""
        tokens = turn.tokens
        if not tokens or tokens.tokenizer != self.hash:
            tokens = self.tokens_for(turn.messages, turn.tools, turn.reply)
        elif (processor := self.image_processor) and (images := self._images_in(turn.messages)):
            # Ids that were read from a file do not name their pictures.
            prompt = processor.expand(processor.collapse(tokens.prompt, images), images)
            return Row.of_turn(prompt, tokens.reply)
        return Row.of_turn(tokens.prompt, tokens.reply)

    def _images_in(self, messages: Sequence[Message]) -> list[Image]:
        """Returns the pictures in the order in which the prompt shows them."""
        if not (images := images_of(messages)):
            return []
        if not all(isinstance(image, Image) for image in images):
            raise EpisodeError("a part of the type 'image' must hold an `Image`")
        if not self.image_processor:
            name = self.tokenizer.name_or_path or "this model"
            raise EpisodeError(
                f"the prompt has a picture, and Trimtab can show none to {name}. Use a "
                "vision-language model, such as SmolVLM or Qwen3-VL"
            )
        if images_of(messages[self._templated(messages) :]):
            raise EpisodeError("the code format can show pictures only before the first reply")
        has_results = any(message["role"] == "tool" for message in messages)
        return images_of(normalize(messages)) if has_results else images

    @property
    def _prefill(self) -> str:
        """The start of the reply that the prompt holds. In tags, the model samples all of it."""
        return self.template.prefill if self._format == "tools" and self._thinking else ""

    @property
    def prompt_ending(self) -> tuple[str, str]:
        """The text to remove from the end of the template's prompt, and the text to append."""
        prefill, channels = self.template.prefill, self.template.channels
        if channels and self._format != "tools":
            return "", channels.answer_opening
        if channels and self._thinking:  # After a tool result, some templates open the channel.
            return channels.reasoning[0], ""
        if channels and channels.answer_opening:  # gpt-oss has no switch for its reasoning.
            return "", "".join(channels.reasoning)
        if not prefill or (self._thinking and self._format != "tags"):
            return "", ""
        return (prefill, "") if self._thinking else ("", "\n</think>\n\n")

    def _render(self, messages: Sequence[Message], tools: Tools) -> str:
        if self._format == "tools" and (channels := self.template.channels):
            messages = list(map(channels.for_template, normalize(messages)))
        cut, added = self.prompt_ending
        return self.template.render(messages, tools).removesuffix(cut) + added

    def _estimate_long_prompt(
        self, messages: Sequence[Message], tools: Tools, max_tokens: int
    ) -> int | None:
        if (processor := self.image_processor) and (images := self._images_in(messages)):
            for seen, count in enumerate(accumulate(map(processor.count_slots, images)), start=1):
                if count > 2 * max_tokens:
                    return count * len(images) // seen
        if len(_as_json(messages, tools)) <= _CHUNK_CHARACTERS:
            return None
        rendered = self._render(messages[: self._templated(messages)], tools)
        return self._estimate_long_text(rendered, max_tokens)

    def _estimate_long_text(self, text: str, max_tokens: int) -> int | None:
        """Extrapolates a text's tokens once its start has over twice `max_tokens`, if it does."""
        count = 0
        for end in range(_CHUNK_CHARACTERS, len(text), _CHUNK_CHARACTERS):
            count += len(self.encode(_checked(text[end - _CHUNK_CHARACTERS : end])))
            if count > 2 * max_tokens:
                return count * len(text) // end
        return None

    def _encode_after_prefill(self, text: str) -> Ids:
        if self._prefill:
            reasoning, rest = split_tool_reply(text)
            reasoning = reasoning.lstrip().removeprefix("<think>").lstrip("\n")
            text = (reasoning + rest) if reasoning else f"\n</think>\n\n{rest}"
        return self.encode(text)

    def _is_same_call(self, written: ToolCall, read: ToolCall) -> bool:
        """Compares names and texts. Other types cannot be told apart without a schema."""
        if (written.name, written.arguments.keys()) != (read.name, read.arguments.keys()):
            return False
        pairs = ((value, read.arguments[key]) for key, value in written.arguments.items())
        texts = ((a, b) for a, b in pairs if isinstance(a, str) and isinstance(b, str))
        # The tokenizer may normalize Unicode.
        return all(a == b or self.encode(a) == self.encode(b) for a, b in texts)

    def _decode(self, ids: Sequence[int]) -> str:
        # Special tokens stay: some models count their think tags among them.
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def _templated(self, messages: Sequence[Message]) -> int:
        """Returns how many of the first messages go through the chat template."""
        roles = [message["role"] for message in messages]
        is_continued = self._format == "code" and "assistant" in roles
        return roles.index("assistant") if is_continued else len(roles)

    def _encode_chat(self, as_json: str) -> Ids:
        messages, tools = json.loads(as_json)
        if (first := self._templated(messages)) == len(messages):
            return self.encode(_checked(self._render(messages, tools)))
        # The code format is one continuous reply, with each result written into it.
        ids, tokens = self._encode_json(_as_json(messages[:first], ())), self._control_tokens
        for message in messages[first:]:
            if message["role"] == "assistant":
                ids += self.encode(tokens.escape_reply(message["content"]))
            else:
                result = self.encode(tokens.escape(message["content"][:_CHUNK_CHARACTERS]))
                ids += self.encode("\n") + result[:_MAX_RESULT_TOKENS] + self.encode("\n")
        return ids


def _as_json(messages: Sequence[Message], tools: Tools) -> str:
    """Leaves the pictures out, so that prompts that differ only in them are rendered once."""
    return json.dumps([messages, tools], default=_no_image)


def _no_image(value: object) -> None:
    if not isinstance(value, Image):
        raise EpisodeError(f"a message holds {value!r:.60}, which is neither JSON nor an `Image`")


def _checked(text: str) -> str:
    """Returns the text, unless it has a lone surrogate, on which a tokenizer raises a TypeError."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise EpisodeError(f"the text is not valid Unicode: {error.reason}") from error
    return text
