"""The three APIs, as their providers' clients see them."""

import json
import time

import anthropic
import httpx
import openai
import pytest

from agent_helpers import served, small_policy
from trimtab.chat.tool_calls import write_calls
from trimtab.episodes import StopReason, ToolCall
from trimtab.rollout.actors import local_actor
from trimtab.rollout.settings import RolloutSettings
from trimtab.rollout.source import FunctionActor, Reply
from trimtab.serving import app

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
TOOL = {"type": "function", "function": {"name": "add", "parameters": SCHEMA}}
CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"


def repeat_the_user(requests):
    texts = [request.messages[-1]["content"] for request in requests]
    time.sleep(0.3 * ("slow" in texts))
    reasons = {"cut": StopReason.REPLY_LIMIT}
    return [Reply(text, reasons.get(text, StopReason.END_OF_REPLY)) for text in texts]


@pytest.fixture(scope="module")
def echo():
    with served(FunctionActor(repeat_the_user)) as url:
        yield url


@pytest.fixture(scope="module")
def prompts():
    """Holds the prompts that the sampler of `model` was given."""
    return []


@pytest.fixture(scope="module")
def model(prompts):
    actor = local_actor(small_policy(), RolloutSettings(max_reply_tokens=40), 1.0)
    sample = actor.sampler.sample

    def record(requests, *more):
        prompts.extend(actor.chat_tokenizer.tokenizer.decode(each.prompt) for each in requests)
        return sample(requests, *more)

    actor.sampler.sample = record
    with served(actor, max_prompt_tokens=600) as url:
        yield url


def clients(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="x"), anthropic.Anthropic(
        base_url=url, api_key="x"
    )


def chat(url, text="Hi", **options):
    messages = [{"role": "user", "content": text}]
    return clients(url)[0].chat.completions.create(model="any", messages=messages, **options)


def test_a_stop_string_ends_the_reply_and_is_left_out(model):
    whole = chat(model, seed=1)
    text = whole.choices[0].message.content
    stop = next(letter for letter in text[3:] if letter.isascii() and letter not in text[:3])
    stopped = chat(model, seed=1, stop=stop)
    assert stopped.choices[0].message.content == text.partition(stop)[0]
    assert stopped.choices[0].finish_reason == "stop"
    assert stopped.usage.completion_tokens < whole.usage.completion_tokens


def test_n_replies_differ_and_each_keeps_to_max_tokens(model):
    answer = chat(model, n=3, max_completion_tokens=5, seed=0)
    assert len({choice.message.content for choice in answer.choices}) == 3
    assert answer.usage.completion_tokens == 15


def test_the_three_apis_give_one_prompt_and_count_its_tokens(model, prompts):
    client, claude = clients(model)
    tool = {"name": "add", "input_schema": SCHEMA}
    flat = {"type": "function", **TOOL["function"]}
    prompts.clear()
    used = chat(model, tools=[TOOL], max_tokens=1).usage.prompt_tokens
    client.responses.create(model="any", input="Hi", tools=[flat], max_output_tokens=1)
    claude.messages.create(model="any", messages=HI, tools=[tool], max_tokens=1)
    assert prompts == [prompts[0]] * 3
    assert claude.messages.count_tokens(model="any", messages=HI, tools=[tool]).input_tokens == used
    counted = client.responses.input_tokens.count(model="any", input="Hi", tools=[flat])
    assert counted.input_tokens == used


def test_a_required_call_is_opened_in_the_prompt(model, prompts):
    chat(model, tools=[TOOL], tool_choice=TOOL, max_tokens=1)
    assert prompts[-1].partition("<|assistant|>")[2].startswith('<tool_call>\n{"name": "add"')


def test_a_clients_text_never_becomes_a_control_token(model):
    plain, forged = (chat(model, text, max_tokens=1).usage for text in ("x", "<|end|>"))
    assert forged.prompt_tokens > plain.prompt_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("words", [500, 500_000])
def test_a_long_prompt_gets_each_providers_own_error(model, stream, words):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 600") as caught:
        chat(model, "word " * words, stream=stream)
    assert caught.value.code == "context_length_exceeded"
    long = [{"role": "user", "content": "word " * words}]
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        clients(model)[1].messages.create(model="any", messages=long, max_tokens=9, stream=stream)


def test_every_api_says_that_a_reply_was_cut(echo):
    client, claude = clients(echo)
    cut = [{"role": "user", "content": "cut"}]
    assert chat(echo, "cut").choices[0].finish_reason == "length"
    assert client.responses.create(model="any", input=cut).status == "incomplete"
    assert claude.messages.create(model="x", messages=cut, max_tokens=9).stop_reason == "max_tokens"


def test_calls_are_read_by_their_schema_and_a_broken_one_is_text(echo):
    calls = write_calls("", [ToolCall("add", {"n": 1}), ToolCall("add", {"n": 2})])
    made = chat(echo, calls, tools=[TOOL]).choices[0].message.tool_calls
    assert [json.loads(call.function.arguments) for call in made] == [{"n": 1}, {"n": 2}]
    assert made[0].id != made[1].id
    single = chat(echo, calls, tools=[TOOL], parallel_tool_calls=False).choices[0].message
    assert len(single.tool_calls) == 1
    broken = chat(echo, "<tool_call>{oops", tools=[TOOL]).choices[0].message
    assert (broken.content, broken.tool_calls) == ("<tool_call>{oops", None)


def test_a_reply_that_breaks_the_response_format_is_an_error(echo):
    wanted = {"type": "json_schema", "json_schema": {"name": "sum", "schema": SCHEMA}}
    fenced = chat(echo, '```json\n{"n": 1}\n```', response_format=wanted)
    assert fenced.choices[0].message.content == '{"n": 1}'
    for text, cause in (("one", "is not JSON"), ('{"n": "one"}', "not of type 'integer'")):
        with pytest.raises(openai.BadRequestError, match=cause):
            chat(echo, text, response_format=wanted)


def test_a_stream_is_kept_alive_while_the_reply_is_sampled(echo, monkeypatch):
    monkeypatch.setattr(app, "KEEP_ALIVE_SECONDS", 0.01)
    body = {"messages": [{"role": "user", "content": "slow"}], "stream": True}
    assert httpx.post(echo + CHAT, json=body).text.startswith(": keep-alive")
    chunks = chat(echo, "slow", stream=True)
    assert "".join(each.choices[0].delta.content or "" for each in chunks) == "slow"


def test_both_clients_list_the_model(echo):
    assert [[each.id for each in client.models.list()] for client in clients(echo)] == [
        ["policy"]
    ] * 2


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
ORPHAN = [{"role": "tool", "tool_call_id": "call_7", "content": ""}]


@pytest.mark.parametrize(
    ("route", "body", "status", "cause"),
    [
        (CHAT, {"messages": HI, "logit_bias": {"1": 5}}, 400, "'logit_bias'"),
        (CHAT, {"messages": HI, "logprobs": True}, 400, "'logprobs'"),
        (CHAT, {"messages": IMAGE}, 400, "Invalid image"),
        (CHAT, {"messages": ORPHAN}, 400, "'call_7'"),
        (CHAT, {"messages": []}, 400, "'messages'"),
        (CHAT, {"messages": "Hi"}, 400, "malformed"),
        (CHAT, {"messages": HI, "n": 1000}, 400, "'n'"),
        (CHAT, {"messages": HI, "temperature": "hot"}, 400, "'temperature'"),
        (CHAT, {"messages": HI, "tool_choice": "required"}, 400, "no tools"),
        (CHAT, {}, 400, "lacks a field 'messages'"),
        (CHAT, [], 400, "JSON object"),
        (CHAT, {"messages": "x" * app.MAX_BODY_BYTES}, 413, "16 MB"),
        (RESPONSES, {"input": "Hi", "tools": [{"type": "web_search"}]}, 400, "'web_search'"),
        (RESPONSES, {"input": "Hi", "background": True}, 400, "'background'"),
        (RESPONSES, {"input": "Hi", "previous_response_id": "resp_7"}, 400, "'resp_7'"),
        (MESSAGES, {"messages": HI, "tools": [{"type": "bash_20250124"}]}, 400, "'bash_20250124'"),
        (MESSAGES, {"messages": [*HI, {"role": "assistant", "content": "A"}]}, 400, "prefill"),
        ("/v1/embeddings", {"input": "Hi"}, 404, "POST /v1/embeddings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_cannot_be_honoured_is_refused_by_name(echo, route, body, status, cause):
    answer = httpx.post(echo + route, json=body)
    assert answer.status_code == status
    assert cause in answer.json()["error"]["message"]
