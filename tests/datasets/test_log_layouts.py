"""Writes one conversation in every supported layout, and expects the same episode from each."""

import json
import random
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from anthropic import types as anthropic
from hypothesis import given, settings
from hypothesis import strategies as st
from langchain_core import messages as langchain
from langchain_core.load import dumpd
from openai.types import chat as openai_chat
from openai.types import responses

from trimtab.chat.formats import ToolFormat
from trimtab.datasets.importers import import_logs, read_conversation
from trimtab.episodes import ToolCall

SYSTEM = "Be brief."
TOOLS = [
    {"name": name, "description": f"Calls {name}.", "parameters": {"type": "object"}}
    for name in ("find", "book")
]
OPENAI_TOOLS = [{"type": "function", "function": tool} for tool in TOOLS]


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict
    result: str


@dataclass(frozen=True)
class Exchange:
    """One reply, with the user's message before it (if any) and the results of its calls."""

    question: str
    reasoning: str
    text: str
    calls: list[Call]


texts = st.text('aé語 "\\\n{[,', min_size=1, max_size=6).map(lambda text: f"a{text}z")
values = st.recursive(
    texts | st.integers(-9, 9) | st.booleans() | st.none() | st.just(0.5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=3,
)
arguments = st.dictionaries(st.sampled_from(["City", "name", "type", "args"]), values, max_size=2)


@st.composite
def conversations(draw):
    exchanges = []
    for number in range(draw(st.integers(1, 4))):
        calls = [
            Call(
                f"id{number}{n}", draw(st.sampled_from(TOOLS))["name"], draw(arguments), draw(texts)
            )
            for n in range(draw(st.integers(0, 3)))
        ]
        maybe = st.just("") | texts
        question = draw(maybe if exchanges and exchanges[-1].calls else texts)
        exchanges.append(Exchange(question, draw(maybe), draw(maybe if calls else texts), calls))
    return exchanges


class Layout:
    """Writes conversations in one layout."""

    def user(self, text):
        return [{"role": "user", "content": text}]

    def messages(self, exchanges, with_last_reply=True):
        written, calls = [], []
        for each in exchanges:
            written += self.results(calls) if calls else []
            written += self.user(each.question) if each.question else []
            written += self.reply(each) if with_last_reply or each is not exchanges[-1] else []
            calls = each.calls
        return written

    def conversation(self, exchanges):
        return self.request(self.messages(exchanges))

    def api_calls(self, exchanges):
        return [
            {
                "request": self.request(self.messages(exchanges[: number + 1], False)),
                "response": self.response(each, f"response{number}"),
            }
            for number, each in enumerate(exchanges)
        ]


class OpenAIChat(Layout):
    def request(self, messages):
        return {
            "messages": [{"role": "system", "content": SYSTEM}, *messages],
            "tools": OPENAI_TOOLS,
        }

    def reply(self, exchange):
        calls = [
            {
                "id": call.id,
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments)},
            }
            for call in exchange.calls
        ]
        message = openai_chat.ChatCompletionMessage(
            role="assistant",
            content=exchange.text or None,
            tool_calls=calls or None,
            reasoning_content=exchange.reasoning or None,
        )
        return [message.model_dump()]

    def results(self, calls):
        return [{"role": "tool", "tool_call_id": call.id, "content": call.result} for call in calls]

    def response(self, exchange, name):
        choice = {"index": 0, "finish_reason": "stop", "message": self.reply(exchange)[0]}
        return openai_chat.ChatCompletion(
            id=name, choices=[choice], created=0, model="m", object="chat.completion"
        ).model_dump()


class Responses(Layout):
    def request(self, messages):
        tools = [responses.FunctionTool(type="function", strict=None, **tool) for tool in TOOLS]
        return {"instructions": SYSTEM, "input": messages, "tools": [t.model_dump() for t in tools]}

    def user(self, text):
        return [{"role": "user", "content": [{"type": "input_text", "text": text}]}]

    def reply(self, exchange):
        thought = [{"type": "reasoning_text", "text": exchange.reasoning}]
        text = [{"type": "output_text", "text": exchange.text, "annotations": []}]
        items = [
            responses.ResponseReasoningItem(
                id="r",
                type="reasoning",
                summary=[],
                content=thought if exchange.reasoning else None,
            ),
            exchange.text
            and responses.ResponseOutputMessage(
                id="m", type="message", role="assistant", status="completed", content=text
            ),
            *(
                responses.ResponseFunctionToolCall(
                    id="f",
                    type="function_call",
                    call_id=call.id,
                    name=call.name,
                    arguments=json.dumps(call.arguments),
                )
                for call in exchange.calls
            ),
        ]
        return [item.model_dump() for item in items if item]

    def results(self, calls):
        kind = "function_call_output"
        return [{"type": kind, "call_id": call.id, "output": call.result} for call in calls]

    def response(self, exchange, name):
        return responses.Response(
            id=name,
            object="response",
            created_at=0,
            model="m",
            output=self.reply(exchange),
            parallel_tool_calls=True,
            tool_choice="auto",
            tools=[],
        ).model_dump()


class StoredResponses(Responses):
    """Sends only the new messages, and names the response that they follow."""

    def api_calls(self, exchanges):
        calls, known = super().api_calls(exchanges), 0
        for number, call in enumerate(calls):
            sent = call["request"]["input"]
            previous = f"response{number - 1}" if number else None
            call["request"] |= {"input": sent[known:], "previous_response_id": previous}
            known = len(sent) + len(call["response"]["output"])
        return calls


class Anthropic(Layout):
    def request(self, messages):
        tools = [
            {"name": t["name"], "input_schema": t["parameters"], "description": t["description"]}
            for t in TOOLS
        ]
        system = [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral"}}]
        return {"system": system, "messages": messages, "tools": tools}

    def reply(self, exchange):
        blocks = [
            exchange.reasoning
            and anthropic.ThinkingBlock(
                type="thinking", thinking=exchange.reasoning, signature="s"
            ),
            exchange.text and anthropic.TextBlock(type="text", text=exchange.text),
            *(
                anthropic.ToolUseBlock(type="tool_use", id=c.id, name=c.name, input=c.arguments)
                for c in exchange.calls
            ),
        ]
        return [{"role": "assistant", "content": [each.model_dump() for each in blocks if each]}]

    def results(self, calls):
        blocks = [
            {
                "type": "tool_result",
                "tool_use_id": c.id,
                "content": [{"type": "text", "text": c.result}],
            }
            for c in calls
        ]
        return [{"role": "user", "content": blocks}]

    def response(self, exchange, name):
        usage = {"input_tokens": 1, "output_tokens": 1}
        return anthropic.Message(
            id=name, type="message", model="m", usage=usage, **self.reply(exchange)[0]
        ).model_dump()


class LangChain(Layout):
    def __init__(self, dump, content):
        self.dump, self.content = dump, content

    def request(self, messages):
        system = self.dump(langchain.SystemMessage(SYSTEM))
        return {"messages": [system, *messages], "tools": OPENAI_TOOLS}

    def user(self, text):
        return [self.dump(langchain.HumanMessage(text))]

    def reply(self, exchange):
        calls = [{"id": c.id, "name": c.name, "args": c.arguments} for c in exchange.calls]
        extras = {"reasoning_content": exchange.reasoning} if exchange.reasoning else {}
        message = langchain.AIMessage(exchange.text, tool_calls=calls, additional_kwargs=extras)
        if self.content == "standard":
            message = langchain.AIMessage(content_blocks=message.content_blocks)
        elif self.content == "anthropic":  # The calls are then in the content too.
            blocks = Anthropic().reply(exchange)[0]["content"]
            message = langchain.AIMessage(blocks, tool_calls=calls)
        return [self.dump(message)]

    def results(self, calls):
        return [self.dump(langchain.ToolMessage(c.result, tool_call_id=c.id)) for c in calls]

    def response(self, exchange, name):
        return self.reply(exchange)[0]


def call_json(call):
    return {"name": call.name, "arguments": call.arguments}


def with_reasoning(exchange, text):
    return f"<think>\n{exchange.reasoning}\n</think>\n\n{text}" if exchange.reasoning else text


class ShareGPT(Layout):
    """Gives a reply's text, each call and each result a row of its own."""

    def request(self, messages):
        return {"conversations": messages, "system": SYSTEM, "tools": json.dumps(TOOLS)}

    def user(self, text):
        return [{"from": "human", "value": text}]

    def reply(self, exchange):
        text = with_reasoning(exchange, exchange.text)
        rows = [
            {"from": "function_call", "value": json.dumps(call_json(c))} for c in exchange.calls
        ]
        return [{"from": "gpt", "value": text}, *rows] if text else rows

    def results(self, calls):
        return [{"from": "observation", "value": call.result} for call in calls]


class LlamaFactory(ShareGPT):
    """Has parallel calls in one list, and their results in another."""

    def reply(self, exchange):
        if exchange.text:
            return super().reply(exchange)
        listed = json.dumps(list(map(call_json, exchange.calls)))
        return [{"from": "function_call", "value": with_reasoning(exchange, listed)}]

    def results(self, calls):
        value = json.dumps([call.result for call in calls]) if calls[1:] else calls[0].result
        return [{"from": "observation", "value": value}]


class Hermes(ShareGPT):
    """Has the calls and the results in tags."""

    def reply(self, exchange):
        calls = [f"<tool_call>\n{json.dumps(call_json(c))}\n</tool_call>" for c in exchange.calls]
        text = "\n".join(filter(None, [exchange.text, *calls]))
        return [{"from": "gpt", "value": with_reasoning(exchange, text)}]

    def results(self, calls):
        tagged = (f"<tool_response>\n{call.result}\n</tool_response>" for call in calls)
        return [{"from": "tool", "value": "\n".join(tagged)}]


APIS = [
    OpenAIChat(),
    Responses(),
    StoredResponses(),
    Anthropic(),
    LangChain(langchain.message_to_dict, "text"),
    LangChain(langchain.BaseMessage.model_dump, "standard"),
    LangChain(dumpd, "anthropic"),
]
LAYOUTS = [*APIS, ShareGPT(), LlamaFactory(), Hermes()]


def imported(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return [episode for _, episode in import_logs(path, None)]


@given(conversations())
def test_every_layout_gives_the_same_episode(exchanges):
    episode = read_conversation(OpenAIChat().conversation(exchanges))
    assert [turn.tools for turn in episode.turns] == [tuple(OPENAI_TOOLS)] * len(exchanges)
    expected = [("system", None, SYSTEM)]
    for turn, each in zip(episode.turns, exchanges, strict=True):
        expected += [("user", None, each.question)] if each.question else []
        inputs = [m for m in turn.messages if m["role"] != "assistant"]
        assert [(m["role"], m.get("name"), m["content"]) for m in inputs] == expected
        expected += [("tool", call.name, call.result) for call in each.calls]
        assert turn.train
        assert turn.reply.startswith(with_reasoning(each, each.text))
        calls = tuple(ToolCall(call.name, call.arguments) for call in each.calls)
        assert ToolFormat().parse(turn.reply).calls == calls
    for layout in LAYOUTS:
        assert read_conversation(layout.conversation(exchanges)) == episode, type(layout).__name__


@settings(max_examples=25)
@given(conversations(), st.randoms(use_true_random=False))
def test_api_calls_in_any_order_give_the_episode_of_their_conversation(
    tmp_path_factory, exchanges, order
):
    path = tmp_path_factory.getbasetemp() / "calls.jsonl"
    episode = read_conversation(OpenAIChat().conversation(exchanges) | {"success": False})
    for api in APIS:
        calls = api.api_calls(exchanges)
        calls[-1]["success"] = False
        order.shuffle(calls)
        assert imported(path, calls) == [episode], type(api).__name__


def booking(city):
    calls = [
        Call("a", "find", {"city": city}, "3 hotels"),
        Call("b", "book", {"nights": 2}, "Done"),
    ]
    return [Exchange(f"Stay in {city}.", "", "", calls), Exchange("", "", "Booked.", [])]


@pytest.mark.parametrize("api", APIS, ids=lambda api: type(api).__name__)
def test_results_with_ids_reach_their_calls_in_any_order(api):
    first, second = booking("Oslo")
    messages = [*api.messages([first]), *api.results(first.calls[::-1]), *api.reply(second)]
    results = read_conversation(api.request(messages)).turns[1].messages[-2:]
    assert [(m["name"], m["content"]) for m in results] == [("find", "3 hotels"), ("book", "Done")]


def test_interleaved_conversations_stay_apart(tmp_path):
    cities = [f"City {number}" for number in range(20)]
    calls = [call for city in cities for call in Anthropic().api_calls(booking(city))]
    random.Random(0).shuffle(calls)
    found = imported(tmp_path / "calls.jsonl", calls)
    whole = [read_conversation(Anthropic().conversation(booking(city))) for city in cities]
    assert sorted(found, key=repr) == sorted(whole, key=repr)


def without_empty_fields(message):
    """Parquet cannot store an object that has no keys in any row."""
    return {name: value for name, value in message.model_dump().items() if value != {}}


@pytest.mark.parametrize("layout", [LangChain(without_empty_fields, "text"), Anthropic()])
def test_parquet_adds_no_arguments_of_other_calls(tmp_path, layout):
    records = [layout.conversation(booking(city)) for city in ("Oslo", "Rome")]
    for message in (message for record in records for message in record["messages"]):
        if isinstance(text := message.get("content"), str):  # A column has only one type.
            message["content"] = [{"type": "text", "text": text}]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "logs.parquet")
    found = [episode for _, episode in import_logs(tmp_path / "logs.parquet", None)]
    assert found == list(map(read_conversation, records))


def test_plain_questions_and_answers_give_the_same_episode():
    chat = [["user", "Hi"], ["assistant", "Hello."], ["human", "Add.\n1 2"], ["ai", "3"]]
    episode = read_conversation(chat)
    alpaca = {"instruction": "Add.", "input": "1 2", "output": "3", "history": [["Hi", "Hello."]]}
    assert read_conversation(alpaca) == episode
    last = replace(episode, turns=episode.turns[1:])
    for call in (
        {"messages": chat[:3], "response": "3"},
        {"prompt": chat[:3], "completion": [{"role": "assistant", "content": "3"}]},
        {"inputs": {"messages": [[dumpd(m) for m in langchain.convert_to_messages(chat[:3])]]}}
        | {"outputs": {"generations": [[{"message": dumpd(langchain.AIMessage("3"))}]]}},
        {"request": json.dumps({"messages": chat[:3]})}
        | {"response": {"body": OpenAIChat().response(Exchange("", "", "3", []), "r")}},
    ):
        assert read_conversation(call) == last
