"""Applies a model's chat template, and finds out by probes what the template can show.

Many templates leave out what they do not know without raising, so a probe looks for its own text
in the result. `conversations.py` has the rewrites that make up for what a template lacks.
"""

import json
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from os.path import commonprefix

from transformers import PreTrainedTokenizerBase

from trimtab.chat import conversations
from trimtab.chat.arguments import Tools
from trimtab.chat.control_tokens import ControlTokens
from trimtab.chat.formats import ToolFormat
from trimtab.chat.response_templates import find_channels, read_reply
from trimtab.chat.tool_calls import calls_message, result_message, write_calls
from trimtab.episodes import Message, ToolCall
from trimtab.errors import EpisodeError, SettingsError

_PLAIN_CHAT = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_ROLES = ("system", "user", "assistant", "tool")

_TODAY = datetime(2026, 1, 1)
# transformers passes a template no functions, so a macro replaces the one that reads the clock.
_DATE_CODES = [*"aAbBcdDeFHIjmMpSTuwxXyYzZ", "-d", "-m", "-H", "-I"]
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{c}', {json.dumps(_TODAY.strftime(f'%{c}'))})" for c in _DATE_CODES)
    + " }}{% endmacro %}\n"
)

_SYSTEM = {"role": "system", "content": "ProbeRules"}
_LATER_SYSTEM = {"role": "system", "content": "ProbeReminder"}
_QUESTION = {"role": "user", "content": "ProbeQuestion"}
_ANSWER = {"role": "assistant", "content": "ProbeAnswer"}
_FOLLOW_UP = {"role": "user", "content": "ProbeFollowUp"}
_CALL = ToolCall("probe_tool", {"word": "ProbeArgument"})
_SECOND_CALL = ToolCall("probe_tool", {"word": "ProbeSecond"})
_TOOL = {
    "type": "function",
    "function": {
        "name": _CALL.name,
        "description": "ProbeDescription",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "Any."}},
            "required": ["word"],
        },
    },
}


def _answered(*calls: ToolCall) -> list[Message]:
    message = calls_message("", calls, 1)
    results = enumerate(message["tool_calls"])
    return [message, *(result_message(call, f"ProbeResult{'X' * n}Y") for n, call in results)]


def _common_start(*texts: str) -> str:
    return commonprefix(texts)  # noqa: RUF071


class ChatTemplate:
    """Renders conversations with a tokenizer's chat template.

    Args:
        tokenizer: The tokenizer. If it has no chat template, it is given a plain one.
        thinking: The template's `enable_thinking` switch.
        stop_ids: The tokens that the model's configuration says end a reply.
        image_token: The placeholder of a picture, if the model takes pictures.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        thinking: bool,
        stop_ids: Iterable[int],
        image_token: str = "",
    ) -> None:
        tokenizer.chat_template = tokenizer.chat_template or _PLAIN_CHAT
        self._tokenizer, self.thinking, self._stop_ids = tokenizer, thinking, frozenset(stop_ids)
        self._image_token = image_token
        image_ids = tokenizer.encode(image_token, add_special_tokens=False) if image_token else []
        self.control_tokens = ControlTokens(tokenizer, {*self._stop_ids, *image_ids})
        self.channels = find_channels(self.source(with_tools=True))

    def source(self, with_tools: bool) -> str:
        """Returns the template's Jinja source, with a clock that always shows the same day."""
        source: str = self._tokenizer.get_chat_template(tools=[] if with_tools else None)
        return _FIXED_CLOCK + source if "strftime_now" in source else source

    def render(self, messages: Sequence[Message], tools: Tools = ()) -> str:
        """Returns the prompt for the next reply, as text for `ControlTokens.encode`.

        A picture is one placeholder in it.

        Raises:
            EpisodeError: The template cannot show this conversation.
        """
        chat = list(map(self._escape, conversations.normalize(messages)))
        tools = self.control_tokens.escape(tools)
        for role in {message["role"] for message in chat}.difference(_ROLES):
            if not re.search(rf"""['"]{re.escape(role)}['"]""", self.source(bool(tools))):
                raise EpisodeError(f"the chat template has no role {role!r:.40}")
        uses_tools = bool(tools) or any("tool_calls" in m or m["role"] == "tool" for m in chat)
        if uses_tools and not self.supports_tools:
            chat, tools, uses_tools = conversations.tools_as_text(chat, tools), (), False
        if uses_tools and not self.supports_parallel_calls:
            chat = conversations.one_call_at_a_time(chat)
        if not (self.supports_system_with_tools if uses_tools else self.supports_system_role):
            chat = conversations.system_as_user(chat)
        elif any(m["role"] == "system" for m in chat[1:]) and not self._supports_later_system:
            chat = conversations.one_system_message(chat)
        with suppress(EpisodeError):
            return self._apply(chat, tools)
        # Some templates insist on alternating roles, on the form of an id, or on a description.
        chat = conversations.renumber_calls(conversations.join_same_roles(chat))
        return self._apply(chat, conversations.complete_schemas(tools))

    def _escape(self, message: Message) -> Message:
        """Escapes a message and makes its content one text, so that every rewrite can treat it.

        A picture becomes the image token, which no escaped text can spell.
        """
        escape = self.control_tokens.escape_message
        if isinstance(parts := message["content"], str):
            return escape(message)
        texts = (
            self._image_token
            if part["type"] == "image"
            else escape(message | {"content": part["text"]})["content"]
            for part in parts
        )
        return escape(message | {"content": ""}) | {"content": "".join(texts)}

    def write_calls(self, content: str, calls: Sequence[ToolCall]) -> str:
        """Returns a reply with tool calls in this model's own syntax, without its end token."""
        if not self.supports_tools:
            return write_calls(content, calls) + self.reply_suffix
        written = self._write_natively(calls)[0]
        if self.channels:
            return self.channels.write(content, written)
        # A call in bare JSON is a call only if it is the whole reply.
        written = written.strip()
        after_text, after_reasoning = self._gaps_before_call
        gap = after_reasoning if content.endswith("</think>") else after_text
        return written if written.startswith("{") else gap.join(filter(None, [content, written]))

    def check(self, needs_history: bool) -> None:
        """Raises a SettingsError if the template cannot show a plain conversation.

        Args:
            needs_history: Whether prompts will hold earlier turns as messages of their own.
        """
        chat = [_SYSTEM, _QUESTION, *([_ANSWER, _FOLLOW_UP] if needs_history else [])]
        try:
            prompt = self.render(chat)
        except EpisodeError as error:
            raise SettingsError(f"The model cannot be prompted, since {error}.") from error
        for message in chat:
            if message["content"] not in prompt:
                raise SettingsError(
                    f"The model's chat template leaves out a message of the {message['role']}. "
                    "Put a template that shows it in chat_template.jinja, in the model's folder."
                )

    # What the probes find

    @cached_property
    def supports_tools(self) -> bool:
        """Whether the template shows tools, calls and results. Unreadable calls raise."""
        chats = [_QUESTION], [_QUESTION, *_answered(_CALL)]
        with suppress(EpisodeError):
            first, later = (self._apply(chat, [_TOOL]) for chat in chats)
            shows_tools = all("ProbeDescription" in prompt for prompt in (first, later))
            shows_call = later.count(_CALL.name) > first.count(_CALL.name)
            if shows_tools and shows_call and "ProbeResult" in later:
                if self.response_template or self._is_probe_call(self._probe_call):
                    return True
                raise SettingsError(
                    f"Trimtab cannot read this model's tool calls, such as {self._probe_call!r}. "
                    "Add a response_template for them to its tokenizer_config.json."
                )
        return False

    @cached_property
    def response_template(self) -> dict[str, object] | None:
        """How transformers parses this model's replies, if its calls cannot be read as text."""
        if self.channels:
            return self.channels.response_template
        own: dict[str, object] | None = getattr(self._tokenizer, "response_template", None)
        with suppress(EpisodeError):
            if own and not self._is_probe_call(self._probe_call):
                ids = self.control_tokens.encode(self._probe_call)
                if self._is_probe_call(read_reply(ids, own, self._tokenizer) or ""):
                    return own
        return None

    @cached_property
    def supports_parallel_calls(self) -> bool:
        chat = [_QUESTION, *_answered(_CALL, _SECOND_CALL)]
        return self._shows(chat, [_TOOL], also=_SECOND_CALL.arguments["word"])

    @cached_property
    def supports_system_role(self) -> bool:
        chats = [_SYSTEM, _QUESTION], [_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP]
        return all(self._shows(chat, only="system") for chat in chats)

    @cached_property
    def supports_system_with_tools(self) -> bool:
        chats = [_SYSTEM, _QUESTION], [_SYSTEM, _QUESTION, *_answered(_CALL)]
        return self.supports_system_role and all(
            self._shows(chat, [_TOOL], only="system") for chat in chats
        )

    @cached_property
    def _supports_later_system(self) -> bool:
        second = [_SYSTEM, _LATER_SYSTEM, _QUESTION]
        later = [_SYSTEM, _QUESTION, _ANSWER, _LATER_SYSTEM, _FOLLOW_UP]
        return self._shows(second) and self._shows(later)

    @cached_property
    def prefill(self) -> str:
        """The open `<think>` tag with which some templates start the reply."""
        prompt = self._apply([_QUESTION])
        return prompt[prompt.rindex("<think>") :] if prompt.rstrip().endswith("<think>") else ""

    @cached_property
    def end_id(self) -> int:
        """The token with which the template ends a reply, or else the tokenizer's EOS token."""
        return self._ending[1]

    @cached_property
    def reply_suffix(self) -> str:
        """What the template writes between a reply's text and its end token, unless it is blank."""
        return self._ending[0] if self._ending[0].strip() else ""

    @cached_property
    def _ending(self) -> tuple[str, int]:
        with suppress(EpisodeError):
            generation_prompt = self._apply([_QUESTION]).partition(_QUESTION["content"])[2]
            last, between = (
                self._apply(chat, (), False).partition(_ANSWER["content"])[2]
                for chat in ([_QUESTION, _ANSWER], [_QUESTION, _ANSWER, _FOLLOW_UP])
            )
            between = between.partition(_FOLLOW_UP["content"])[0]
            last = "" if last == generation_prompt else last
            # gpt-oss has another token for its last reply. GLM has none, so a reply ends where the
            # next message starts.
            for text in _common_start(last, between), last, between:
                if (found := self._first_token(text)) is not None:
                    token = self._tokenizer.added_tokens_decoder[found].content
                    return text.partition(token)[0], found
        return "", int(self._tokenizer.eos_token_id)

    @cached_property
    def call_end_id(self) -> int:
        """The token with which the template ends a reply that makes calls."""
        if not self.supports_tools:
            return self.end_id
        written, found = self._write_natively([_CALL])
        if found is None:
            after = self._apply([_QUESTION, *_answered(_CALL)], [_TOOL]).rpartition(written)[2]
            found = self._first_token(after.partition("ProbeResult")[0])
        return self.end_id if found is None else found

    def _first_token(self, text: str) -> int | None:
        """Returns the first control token. Of several in a row, it prefers a declared stop."""
        tokens = self.control_tokens
        run = re.search(f"(?:{tokens.pattern.pattern})+", text)
        ids = [tokens.ids[each] for each in tokens.pattern.findall(run[0] if run else "")]
        return next((each for each in ids if each in self._stop_ids), ids[0] if ids else None)

    @cached_property
    def _gaps_before_call(self) -> list[str]:
        """The template's white space before a call: after text, and after reasoning."""
        gaps = ["\n", "\n"]
        for index, content in enumerate(["ProbeText", "<think>\nProbeText\n</think>"]):
            with suppress(EpisodeError):
                chat = self._apply([_QUESTION, calls_message(content, [_CALL], 1)], [_TOOL], False)
                if found := re.search(r"ProbeText(?:\s*</think>)?(\s*)", chat):
                    gaps[index] = found[1]
        return gaps

    @cached_property
    def _probe_call(self) -> str:
        return self._write_natively([_CALL])[0].strip()

    def _is_probe_call(self, reply: str) -> bool:
        return ToolFormat().parse(reply).calls == (_CALL,)

    def _write_natively(self, calls: Sequence[ToolCall]) -> tuple[str, int | None]:
        """Returns the calls as the template writes them, and the end token that follows, if any."""
        before = self._apply([_QUESTION, _ANSWER], [_TOOL], False).partition(_ANSWER["content"])[0]
        chat = self._apply([_QUESTION, calls_message("", calls, 1)], [_TOOL], False)
        shared = _common_start(before, chat)
        if shared != before:  # Two different tags may start alike.
            shared = re.sub(r"[<\[][^<>\[\]\n]*\Z", "", shared)
        written, tokens = chat[len(shared) :], self.control_tokens
        own_end = self.channels.call_end if self.channels else None
        for token in tokens.pattern.finditer(written):
            if token[0] == own_end or tokens.ids[token[0]] in {*self._stop_ids, self.end_id}:
                return written[: token.start()], tokens.ids[token[0]]
        return written, None

    def _shows(
        self, chat: list[Message], tools: Tools = (), only: str | None = None, also: str = ""
    ) -> bool:
        """Says whether the prompt has the text of every message, or of those of one role."""
        texts = [message["content"] for message in chat if only in (None, message["role"])]
        with suppress(EpisodeError):
            prompt = self._apply(chat, tools)
            return all(text in prompt for text in [*texts, also])
        return False

    @cached_property
    def _takes_strings(self) -> bool:
        """Whether the template shows content that is no list of parts."""
        with suppress(EpisodeError):
            prompt = self._run([_QUESTION, _ANSWER, _FOLLOW_UP], (), True)
            return _QUESTION["content"] in prompt and _ANSWER["content"] in prompt
        return False

    def _as_parts(self, message: Message) -> Message:
        """Splits content at its pictures again, since the template writes their placeholders."""
        first, *others = message["content"].split(self._image_token)
        if not others and self._takes_strings:
            return message
        parts = [{"type": "text", "text": first}] if first or not others else []
        for text in others:
            parts += [{"type": "image"}, *([{"type": "text", "text": text}] if text else [])]
        return message | {"content": parts}

    def _apply(
        self, chat: list[Message], tools: Tools = (), add_generation_prompt: bool = True
    ) -> str:
        chat = list(map(self._as_parts, chat)) if self._image_token else chat
        return self._run(chat, tools, add_generation_prompt)

    def _run(self, chat: list[Message], tools: Tools, add_generation_prompt: bool) -> str:
        try:
            rendered = self._tokenizer.apply_chat_template(
                chat,
                tools=list(tools) or None,
                chat_template=self.source(bool(tools)),
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                enable_thinking=self.thinking,
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise EpisodeError(f"the chat template refuses the conversation: {error}") from error
        return str(rendered)
