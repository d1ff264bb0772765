"""Builds a chat template with which a server renders the same prompts as `ChatTokenizer`.

`ChatTemplate` adds in Python what a model's own template lacks. A server runs only Jinja, so this
module wraps the model's template in the steps that the prompts of an environment need.
"""

import json

from trimtab.chat.conversations import TOOL_CALL_INSTRUCTION
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.episodes import ToolCall

# vLLM tokenizes the rendered text whole, so only a change to the text can keep it from spelling a
# control token. A word joiner, which has no width, goes after the token's first character.
# A macro can return only text, so this one leaves its result in `escaped.value`.
_ESCAPE = r"""
{%- set escaped = namespace(value=none, chat=[]) %}
{%- macro escape_control_tokens(value, tokens) %}
  {%- set parts = namespace(done=[], key=none) %}
  {%- set escaped.value = value %}
  {%- if value is string %}
    {%- for token in tokens if token in value %}
      {%- set escaped.value = escaped.value.replace(token, token[0] ~ '\u2060' ~ token[1:]) %}
    {%- endfor %}
  {%- elif value is mapping %}
    {%- for key in value %}
      {{- escape_control_tokens(key, tokens) }}
      {%- set parts.key = escaped.value %}
      {{- escape_control_tokens(value[key], tokens) }}
      {%- set parts.done = parts.done + [(parts.key, escaped.value)] %}
    {%- endfor %}
    {%- set escaped.value = dict(parts.done) %}
  {%- elif value is sequence %}
    {%- for each in value %}
      {{- escape_control_tokens(each, tokens) }}
      {%- set parts.done = parts.done + [escaped.value] %}
    {%- endfor %}
    {%- set escaped.value = parts.done %}
  {%- endif %}
{%- endmacro %}
{%- for message in messages %}
  {%- set writes_tags = message.role in ('system', 'assistant') %}
  {{- escape_control_tokens(message.content or '', barred_in_reply if writes_tags else barred) }}
  {%- set text = escaped.value %}
  {{- escape_control_tokens(dict(message, content=''), barred) }}
  {%- set escaped.chat = escaped.chat + [dict(escaped.value, content=text)] %}
{%- endfor %}
{%- set messages = escaped.chat %}
{{- escape_control_tokens(tools or none, barred) }}
{%- set tools = escaped.value %}
"""
_TOOLS_AS_TEXT = r"""
{%- set spelled = namespace(chat=[], text='') %}
{%- for message in messages %}
  {%- set spelled.text = message.content or '' %}
  {%- if message.role == 'tool' %}
    {%- set spelled.text = '<tool_response>\n' ~ spelled.text ~ '\n</tool_response>' %}
  {%- endif %}
  {%- for call in message.tool_calls or [] %}
    {%- set body = {'name': call.function.name, 'arguments': call.function.arguments} | tojson %}
    {%- set spelled.text = spelled.text ~ ('\n' if spelled.text else '') ~ '<tool_call>\n'
        ~ body.replace('tool_call>', 'tool_call\\u003e') ~ '\n</tool_call>' %}
  {%- endfor %}
  {%- set role = 'user' if message.role == 'tool' else message.role %}
  {%- if role == 'user' and spelled.chat and spelled.chat[-1].role == 'user' %}
    {%- set spelled.text = spelled.chat[-1].content ~ '\n' ~ spelled.text %}
    {%- set spelled.chat = spelled.chat[:-1] %}
  {%- endif %}
  {%- set spelled.chat = spelled.chat + [{'role': role, 'content': spelled.text}] %}
{%- endfor %}
{%- if tools %}
  {%- set has_system = spelled.chat[0].role == 'system' %}
  {%- set spelled.text = (spelled.chat[0].content ~ '\n\n' if has_system else '') ~ 'Tools:' %}
  {%- for tool in tools %}
    {%- set spelled.text = spelled.text ~ '\n' ~ tool.function | tojson %}
  {%- endfor %}
  {%- set spelled.chat = [{'role': 'system', 'content': spelled.text ~ '\n\n' ~ INSTRUCTION}]
      + spelled.chat[1 if has_system else 0:] %}
{%- endif %}
{%- set messages = spelled.chat %}
{%- set tools = none %}
"""
_MERGE_SYSTEM = r"""
{%- if messages | length > 1 and messages[0].role == 'system' %}
  {%- set joined = messages[0].content ~ '\n\n' ~ messages[1].content %}
  {%- set messages = [dict(messages[1], content=joined)] + messages[2:] %}
{%- endif %}
"""
_PARSERS = {
    "<function=": "qwen3_coder",
    "<arg_key>": "glm45",
    "<|tool_call>": "gemma4",
    "to=functions.": "openai",
    "<tool_call>": "hermes",
    "[TOOL_CALLS]": "mistral",
}


def served_template(chat_tokenizer: ChatTokenizer, uses_tools: bool) -> str:
    """Returns the Jinja source of the template to serve the model with."""
    template = chat_tokenizer.template
    original = template.source(uses_tools)
    variables = {
        "enable_thinking": template.thinking,
        "barred": sorted(template.control_tokens.ids),
        "barred_in_reply": template.control_tokens.barred_in_reply,
    }
    before = "".join(
        f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} %}}\n"
        for name, value in variables.items()
    )
    before += _ESCAPE
    if uses_tools and not template.supports_tools:
        before += _TOOLS_AS_TEXT.replace("INSTRUCTION", json.dumps(TOOL_CALL_INSTRUCTION))
    native_tools = uses_tools and template.supports_tools
    if not (template.supports_system_with_tools if native_tools else template.supports_system_role):
        before += _MERGE_SYSTEM
    cut, added = chat_tokenizer.prompt_ending
    original = original.removesuffix("\n")  # As Jinja does at the end of a template.
    ending = f"rendered.removesuffix({json.dumps(cut)}) ~ {json.dumps(added)}"
    return (
        f"{before}{{%- set rendered %}}\n{original}{{% endset %}}"
        f"{{{{ ({ending}) if add_generation_prompt else rendered }}}}"
    )


def tool_parser(chat_tokenizer: ChatTokenizer) -> str:
    """Returns the name of vLLM's parser for this model's tool call syntax."""
    written = chat_tokenizer.template.write_calls("", [ToolCall("tool", {"word": "ice"})])
    return next((name for mark, name in _PARSERS.items() if mark in written), "llama3_json")
