"""Native tool calls, from the schema in the prompt to the result in the next one."""

import json
from dataclasses import replace
from functools import partial
from typing import Annotated, Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from helpers import DESK, DESK_TASK, make_tokenizer, rollouts_for, scripted, tagged
from trimtab import ToolCall
from trimtab.chat.formats import ToolFormat
from trimtab.chat.served_template import served_template, tool_parser
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.chat.tool_calls import read_calls, write_calls
from trimtab.envs.tools import Toolbox
from trimtab.episodes import StopReason
from trimtab.errors import SettingsError
from trimtab.rollout.source import FunctionActor, Reply

LOOK = ToolCall("look_up", {"order": "A1"})
SETTLE = ToolCall("settle", {"order": "A1", "refund": True})
# Each writes a call in the syntax of a family of models.
SYNTAXES = {
    "hermes": "<tool_call>\n{{ f | tojson }}\n</tool_call>",
    "xml": "<tool_call>\n<function={{ f.name }}>\n{% for k, v in f.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
    "llama": '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}',
    "mistral": "[TOOL_CALLS][{{ f | tojson }}]",
    "mistral-named": "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}",
}


def tokenizer_with(syntax, thinking=True):
    tokenizer = make_tokenizer()
    if syntax:
        tokenizer.chat_template = (
            "{% if tools %}OWN {{ tools | tojson }}{% endif %}{% for m in messages %}"
            "<|{{ m.role }}|>{{ m.content }}"
            "{% for c in m.tool_calls or [] %}{% set f = c.function %}"
            + syntax
            + "{% endfor %}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|assistant|>"
            "{% if not enable_thinking %}<think></think>{% endif %}{% endif %}"
        )
    return ChatTokenizer(tokenizer, PromptSettings(format="tools", thinking=thinking))


def play(*replies):
    rollouts = rollouts_for(DESK, PromptSettings(format="tools"))
    return rollouts.rollout_one(scripted(*replies), DESK_TASK, 0)


@pytest.fixture(scope="module")
def episode():
    lost = ToolCall("look_up", {"order": "B2"})
    both = write_calls("<think>Try both.</think>One moment.", [lost, LOOK])
    return play("<think>Hm.</think>Your number?", both, write_calls("", [SETTLE, LOOK]))


def test_plain_replies_and_several_calls_a_turn_make_one_growing_chat(episode):
    assert episode.success
    assert [len(turn.actions) for turn in episode.turns] == [1, 2, 1]
    assert episode.turns[0].actions == ("Your number?",)
    *_, asked, lost, found = episode.turns[2].messages
    assert [call["id"] for call in asked["tool_calls"]] == [
        m["tool_call_id"] for m in (lost, found)
    ]
    assert json.loads(found["content"]) == {"item": "kettle", "days_ago": 3}
    assert episode.turns[2].messages[:4] == episode.turns[1].messages


@pytest.mark.parametrize("syntax", SYNTAXES)
def test_the_models_own_template_shows_the_tools_and_writes_the_calls(episode, syntax):
    chat_tokenizer, turn = tokenizer_with(SYNTAXES[syntax]), episode.turns[2]
    shown = chat_tokenizer.tokenizer.decode(chat_tokenizer.encode_prompt(turn.messages, turn.tools))
    assert shown.startswith("OWN [")
    assert "Its number, such as A123." in shown
    assert '<|tool|>{"item": "kettle"' in shown
    written = chat_tokenizer.decode_reply(chat_tokenizer.encode_reply(write_calls("", [LOOK])))
    assert written in shown
    assert play(written, "Bye.").turns[1].observation.startswith('{"item"')


def test_a_template_without_tools_gets_them_spelt_out(episode):
    chat_tokenizer, turn = tokenizer_with(None), episode.turns[2]
    shown = chat_tokenizer.tokenizer.decode(chat_tokenizer.encode_prompt(turn.messages, turn.tools))
    assert '"name": "settle"' in shown.partition("<|user|>")[0]
    assert str(LOOK) in shown
    assert shown.count("<tool_response>") == 2


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("reply_format", ["tools", "tags"])
@pytest.mark.parametrize(
    "template",
    [
        *(tokenizer_with(syntax).tokenizer.chat_template for syntax in (None, *SYNTAXES.values())),
        "\n{% for m in messages %}{{ m.content }}\n{% endfor %}<think>\n{{ '' }}\n",
        "{% macro say(m) %}{{ m.role }}: {{ m.content }}{% endmacro %}{% for m in messages %}"
        "{{ raise_exception('No.') if m.role == 'system' else say(m) }}{% endfor %}",
    ],
    ids=["no-tools", *SYNTAXES, "opens-think", "no-system"],
)
def test_a_server_renders_the_prompts_that_training_saw(episode, template, reply_format, thinking):
    tokenizer, uses_tools = make_tokenizer(), reply_format == "tools"
    tokenizer.chat_template = template
    chat_tokenizer = ChatTokenizer(
        tokenizer, PromptSettings(format=reply_format, thinking=thinking)
    )
    served = served_template(chat_tokenizer, uses_tools)
    for turn in episode.turns if uses_tools else episode.turns[:2]:
        tools = turn.tools if uses_tools else ()
        text = tokenizer.apply_chat_template(
            list(turn.messages),
            list(tools) or None,
            chat_template=served,
            add_generation_prompt=True,
            tokenize=False,
        )
        assert chat_tokenizer.encode(text) == chat_tokenizer.encode_prompt(turn.messages, tools)


def test_each_syntax_gets_its_parser_in_vllm():
    parsers = [tool_parser(tokenizer_with(syntax)) for syntax in (None, *SYNTAXES.values())]
    assert parsers == ["hermes", "hermes", "qwen3_coder", "llama3_json", "mistral", "mistral"]


def test_a_syntax_that_cannot_be_read_is_refused():
    with pytest.raises(SettingsError, match="CALL probe_tool"):
        tokenizer_with("CALL {{ f.name }}")


@pytest.mark.parametrize("thinking", [True, False])
def test_thinking_is_the_templates_switch(episode, thinking):
    chat_tokenizer, turn = tokenizer_with(SYNTAXES["hermes"], thinking), episode.turns[0]
    shown = chat_tokenizer.tokenizer.decode(chat_tokenizer.encode_prompt(turn.messages, turn.tools))
    assert shown.endswith("</think>") != thinking
    assert ToolFormat(thinking).parse(turn.reply).well_formed == thinking


def test_a_template_that_opens_the_reasoning_itself_neither_leaks_nor_doubles_it(episode):
    def tokenizer_for(**prompt):
        tokenizer = make_tokenizer()
        tokenizer.chat_template = "{{ messages[-1].content }}<|assistant|><think>\n{{ '' }}"
        return ChatTokenizer(tokenizer, PromptSettings(**prompt))

    def continuation(chat_tokenizer, reply):
        row = chat_tokenizer.row(replace(episode.turns[0], reply=reply))
        return chat_tokenizer.tokenizer.decode(row.ids).partition("<|assistant|>")[2]

    tools, closed = tokenizer_for(format="tools"), "<think>\n\n</think>\n\nHi<|end|>"
    assert ToolFormat().parse(tools.decode_reply(tools.encode("cut off in mid"))).actions == ()
    assert continuation(tools, "<think>Hm</think>Hi") == "<think>\nHm</think>Hi<|end|>"
    assert continuation(tools, "Hi") == closed
    assert continuation(tokenizer_for(format="tools", thinking=False), "Hi") == closed
    assert continuation(tokenizer_for(), tagged("up")) == tagged("up") + "<|end|>"


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        ('<tool_call>{"name": "look_up"', "not closed"),
        ("<tool_call>look it up</tool_call>", "could not be read"),
        (f"<tool_call>{'[' * 5000}</tool_call>", "too deeply"),
        ("<think>and on and on", "empty"),
        (write_calls("", [ToolCall("lookup")]), "Did you mean 'look_up'?"),
        (write_calls("", [ToolCall("look_up")]), "'order' is a required property"),
        (write_calls("", [ToolCall("look_up", {"order": "A1", "fast": 1})]), "fast: Extra"),
        ("<function=look_up><parameter=order>A1</parameter></function>", "complete call"),
        (f"```json\n{LOOK}\n```", "not marked as a call"),
        (write_calls("", [ToolCall("settle", {"order": "A1", "refund": "maybe"})]), "boolean"),
    ],
    ids=range(10),
)
def test_a_bad_call_is_an_invalid_turn_that_the_model_hears_about(reply, told):
    first, second = play(reply, write_calls("", [SETTLE])).turns
    assert (first.valid, second.valid) == (False, True)
    assert told in second.messages[-1]["content"]
    assert (bool(first.invalid_reason), second.invalid_reason) == (True, "")


texts = st.text(st.characters(codec="utf-8")) | st.sampled_from(["</tool_call>", "</think>"])
values = st.recursive(st.none() | st.integers() | texts, st.lists, max_leaves=4)


@given(st.lists(st.builds(ToolCall, texts, st.dictionaries(texts, values, max_size=3)), max_size=3))
def test_calls_read_back(calls):
    assert read_calls(write_calls("Hello.", calls)) == ("Hello.", tuple(calls))
    assert ToolFormat().parse(write_calls("<think>Hm.</think>Hi.", calls)).calls == tuple(calls)


@given(st.lists(st.sampled_from([*'{}[]":,a', "<tool_call>", "</tool_call>", "[TOOL_CALLS]"])))
def test_no_reply_raises(pieces):
    parsed = ToolFormat().parse("".join(pieces))
    assert parsed.well_formed == bool(parsed.calls or parsed.actions) != bool(parsed.error)


def test_a_plain_function_is_a_tool():
    def convert(amount: float, schema: Literal["eur", "usd"] = "eur") -> dict:
        """Converts money.

        Args:
            amount: How much,
                in pounds.
        """
        return {schema: amount * 2}

    toolbox = Toolbox([convert])
    assert toolbox.schemas[0]["function"] == {
        "name": "convert",
        "description": "Converts money.",
        "parameters": {
            "type": "object",
            "required": ["amount"],
            "properties": {
                "amount": {"type": "number", "description": "How much, in pounds."},
                "schema": {"type": "string", "enum": ["eur", "usd"], "default": "eur"},
            },
        },
    }
    assert toolbox.call(ToolCall("convert", {"amount": "2"}))[0].observation.text == '{"eur": 4.0}'
    with pytest.raises(SettingsError, match="docstring"):
        Toolbox([lambda: 1])


def schema_of(argument):
    parameters = {"properties": {"x": argument}, "$defs": {"Count": {"type": "integer"}}}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


UNQUOTED = [
    "<tool_call><function=f><parameter=x>{}</parameter></function></tool_call>",
    "<tool_call>f<arg_key>x</arg_key><arg_value>{}</arg_value></tool_call>",
]


@pytest.mark.parametrize("syntax", UNQUOTED, ids=["xml", "glm"])
@pytest.mark.parametrize(
    ("argument", "written", "value"),
    [
        ({"type": "string"}, '{"port": 80}', '{"port": 80}'),
        ({"type": "string"}, " 007", " 007"),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": "integer"}, "7", 7),
        ({"type": "number"}, "1e-3", 0.001),
        ({"type": "boolean"}, "False", False),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/$defs/Count"}, "3", 3),
        ({"type": "array", "items": {"type": "integer"}}, '["1", 2]', [1, 2]),
        ({"type": "array"}, "['a', True]", ["a", True]),
        ({"type": "object"}, '{"port": 80}', {"port": 80}),
        ({}, "[1]", [1]),
    ],
)
def test_the_schema_gives_an_unquoted_argument_its_type(syntax, argument, written, value):
    parsed = ToolFormat().parse(syntax.format(written), schema_of(argument))
    assert (repr(parsed.calls[0].arguments), parsed.well_formed) == (repr({"x": value}), True)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ({"type": "integer"}, 1.5),
        ({"type": "number"}, "nan"),
        ({"type": "string"}, 7),
        ({"type": ["integer", "null"]}, "null"),
        ({"type": "integer", "maximum": 3}, "4"),
        ({"enum": ["a"]}, "b" * 5000),
        ({"type": "object", "required": ["y"]}, {}),
    ],
    ids=range(7),
)
def test_an_argument_that_does_not_fit_makes_the_reply_invalid(argument, value):
    parsed = ToolFormat().parse(write_calls("", [ToolCall("f", {"x": value})]), schema_of(argument))
    assert parsed.error == parsed.invalid_reason
    assert parsed.error.startswith("The arguments do not fit f: x: ")
    assert len(parsed.error) < 300


@pytest.mark.parametrize("argument", [{"type": "str"}, {"$ref": "#/$defs/Absent"}])
def test_a_faulty_schema_is_reported_and_not_held_against_the_model(argument, caplog):
    reply = write_calls("", [ToolCall("f", {"x": "a"})])
    assert ToolFormat().parse(reply, schema_of(argument)).well_formed
    assert "not checked" in caplog.text


@pytest.mark.parametrize(
    "body",
    [
        "<function=f><parameter=a>1</parameter><parameter=x>2</function>",
        "<function=f><parameter=a>1<parameter=x>2</parameter></function>",
        "<function=f><parameter=x>1</parameter><parameter=x>2</parameter></function>",
        "<function=f>x=2</function>",
        "<function=f></function><function=g></function>",
        "f<arg_key>x</arg_key>",
        '{"name": "f", "args": {"x": 2}}',
        '{"name": "f", "x": 2}',
        '{"name": "f", "arguments": {}, "parameters": {"x": 2}}',
        '{"name": "f", "arguments": 0}',
        "f<arg_key>a</arg_key><arg_value>1<arg_key>x</arg_key><arg_value>2</arg_value>",
    ],
)
def test_no_part_of_a_call_is_skipped(body):
    parsed = ToolFormat().parse(f"<tool_call>{body}</tool_call>")
    assert (parsed.calls, parsed.well_formed) == ((), False)


def test_text_that_is_cut_at_the_limit_is_not_a_valid_turn():
    actor = FunctionActor(lambda _: [Reply("and so on and", StopReason.REPLY_LIMIT)])
    rollouts = rollouts_for(DESK, PromptSettings(format="tools"))
    turn = rollouts.rollout_one(actor, DESK_TASK, 0).turns[0]
    assert not turn.valid
    assert turn.invalid_reason == "The reply was cut at rollout.max_reply_tokens."


def result_of(function, **arguments):
    toolbox = Toolbox([function])
    name = toolbox.schemas[0]["function"]["name"]
    return toolbox.call(ToolCall(name, arguments))[0].observation.text


class Cup(BaseModel):
    size: int


def test_pydantic_fields_give_defaults_descriptions_and_limits():
    def brew(
        tea: str = Field(description="Which."),
        minutes: int = Field(default=3, le=9),
        extras: list[str] = Field(default_factory=list),  # noqa: B008
        spoons: Annotated[int, Field(ge=1)] = 1,
        cup: Cup | None = None,
    ) -> str:
        """Brews tea."""
        return f"{tea} {minutes} {extras} {spoons} {cup!r}"

    parameters = Toolbox([brew]).schemas[0]["function"]["parameters"]
    assert parameters["required"] == ["tea"]
    assert parameters["properties"]["tea"] == {"type": "string", "description": "Which."}
    assert parameters["properties"]["minutes"] == {"type": "integer", "default": 3, "maximum": 9}
    assert result_of(brew, tea="green") == "green 3 [] 1 None"
    assert result_of(brew, tea="green", cup={"size": "2"}).endswith("Cup(size=2)")
    for bad in {}, {"tea": "green", "minutes": 10}, {"tea": "green", "spoons": 0}:
        assert result_of(brew, **bad).startswith("Error: The arguments do not fit brew")


def find(shop: str, item: str) -> str:
    """Finds an item."""
    return f"{item} in {shop}"


class Finder:
    """Finds an item."""

    def __call__(self, item: str) -> str:
        return find("north", item)


@pytest.mark.parametrize(
    ("function", "name"),
    [(partial(find, "north"), "find"), (partial(find, shop="north"), "find"), (Finder(), "Finder")],
)
def test_partials_and_callable_objects_are_tools(function, name):
    assert Toolbox([function]).schemas[0]["function"] == {
        "name": name,
        "description": "Finds an item.",
        "parameters": {
            "type": "object",
            "properties": {"item": {"type": "string"}},
            "required": ["item"],
        },
    }
    assert result_of(function, item="tea") == "tea in north"
    assert result_of(function, item="tea", shop="south").startswith("Error")


def test_what_cannot_be_a_tool_is_refused_with_the_cause():
    async def wait(seconds: int):
        """Waits."""

    def use(finder: Finder):
        """Uses it."""

    def misspelt(item: "Strr"):  # noqa: F821
        """Finds."""

    causes = [("find", "a function"), (partial(wait), "async"), (use, "Finder"), (misspelt, "Strr")]
    for function, cause in causes:
        with pytest.raises(SettingsError, match=cause):
            Toolbox([function])
