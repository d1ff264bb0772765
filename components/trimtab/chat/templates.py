"""Applies a model's chat template, with fallbacks for tools, the system role and no template."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from trimtab.chat.arguments import Tools
from trimtab.chat.tool_calls import as_call, calls_message, read_calls, write_calls
from trimtab.episodes import Message, ToolCall
from trimtab.errors import EpisodeError, SettingsError

_PLAIN_CHAT = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}\n\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

TOOL_CALL_INSTRUCTION = write_calls(
    "To use a tool, reply:", [ToolCall("NAME", {"ARGUMENT": "VALUE"})]
)
_PROBE = ToolCall("probe_tool", {"word": "ice"})
_PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": _PROBE.name,
        "description": "A probe.",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "Any."}},
            "required": ["word"],
        },
    },
}
_QUESTION = {"role": "user", "content": "?"}
_PLACEHOLDER = "§"


class ChatTemplate:
    """Renders conversations with a tokenizer's chat template.

    Args:
        tokenizer: The tokenizer. If it has no chat template, it is given a plain one.
        thinking: The template's `enable_thinking` switch.
        stop_texts: The texts of the tokens that end a reply.
    """

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, thinking: bool, stop_texts: set[str]
    ) -> None:
        tokenizer.chat_template = tokenizer.chat_template or _PLAIN_CHAT
        self._tokenizer, self.thinking, self._stop_texts = tokenizer, thinking, stop_texts

    @cached_property
    def supports_tools(self) -> bool:
        """Whether the template renders tools. It raises if their syntax cannot be parsed."""
        if _PROBE.name not in self._apply([_QUESTION], [_PROBE_TOOL], add_generation_prompt=True):
            return False
        written = self._write_natively([_PROBE])
        with suppress(ValueError):
            if read_calls(written)[1] == (_PROBE,):
                return True
        raise SettingsError(f"Trimtab cannot read this model's tool calls, such as {written!r}")

    @cached_property
    def supports_system_role(self) -> bool:
        with suppress(TemplateError):
            return bool(self._apply([{"role": "system", "content": "."}, _QUESTION], (), True))
        return False

    @cached_property
    def prefill(self) -> str:
        """The open `<think>` tag with which some templates start the reply."""
        prompt = self._apply([_QUESTION], (), add_generation_prompt=True)
        return prompt[prompt.rindex("<think>") :] if prompt.rstrip().endswith("<think>") else ""

    def render(self, messages: list[Message], tools: Tools = ()) -> str:
        """Returns the prompt text for the next reply."""
        uses_tools = tools or any("tool_calls" in message for message in messages)
        if uses_tools and not self.supports_tools:
            messages, tools = _tools_as_text(messages, tools), ()
        try:
            return self._apply(messages, tools, add_generation_prompt=True)
        except TemplateError as error:
            if len(messages) < 2 or messages[0]["role"] != "system":
                raise EpisodeError(
                    f"the chat template refuses the conversation: {error}"
                ) from error
        system, first, *rest = messages  # Some templates refuse the system role.
        merged = first | {"content": f"{system['content']}\n\n{first['content']}"}
        return self.render([merged, *rest], tools)

    def write_calls(self, content: str, calls: Sequence[ToolCall]) -> str:
        """Returns a reply with tool calls in this model's own syntax."""
        if not self.supports_tools:
            return write_calls(content, calls)
        try:
            written = self._write_natively(calls)
        except TemplateError as error:
            raise EpisodeError(f"the chat template refuses the calls: {error}") from error
        # A call in bare JSON is a call only if it is the whole reply.
        return written if written.startswith("{") else "\n".join(filter(None, [content, written]))

    def _write_natively(self, calls: Sequence[ToolCall]) -> str:
        def chat_ending_in(reply: Message) -> str:
            return self._apply([_QUESTION, reply], [_PROBE_TOOL], add_generation_prompt=False)

        plain = chat_ending_in({"role": "assistant", "content": _PLACEHOLDER})
        before = plain.partition(_PLACEHOLDER)[0]
        written = chat_ending_in(calls_message("", calls, 1)).removeprefix(before.rstrip())
        for end in self._stop_texts:
            written = written.partition(end)[0]
        return written.strip()

    def _apply(self, messages: list[Message], tools: Tools, add_generation_prompt: bool) -> str:
        return str(
            self._tokenizer.apply_chat_template(
                messages,
                tools=list(tools) or None,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                enable_thinking=self.thinking,
            )
        )


def _tools_as_text(messages: list[Message], tools: Tools) -> list[Message]:
    """Rewrites tools, calls and results as plain system, user and assistant messages."""
    plain: list[Message] = []
    for message in messages:
        role, content = message["role"], message["content"]
        if role == "tool":
            role, content = "user", f"<tool_response>\n{content}\n</tool_response>"
        calls = [as_call(call["function"]) for call in message.get("tool_calls", ())]
        if plain and role == plain[-1]["role"] == "user":
            plain[-1]["content"] += f"\n{content}"
        else:
            plain.append({"role": role, "content": write_calls(content, calls)})
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        content = "\n\n".join([*system, f"Tools:\n{listed}", TOOL_CALL_INSTRUCTION])
        plain.insert(0, {"role": "system", "content": content})
    return plain
