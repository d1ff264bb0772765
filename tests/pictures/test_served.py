"""Pictures through the three APIs, with their providers' clients."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import httpx
import openai
import pytest

import picture_helpers
from agent_helpers import TOOLS, agent_builder, served
from helpers import always
from picture_helpers import BLUE, RED, b64, claiming
from servers import completion, serving
from trimtab.episodes import Task
from trimtab.images import pieces_of
from trimtab.rollout.source import FunctionActor, Reply
from trimtab.serving import responses
from trimtab.serving.batching import Batcher
from trimtab.serving.chat_model import ChatModel
from trimtab.serving.deployment import DeployedSession, ReplyLimits
from trimtab.serving.protocol import ApiError
from trimtab.serving.relay import Relay
from trimtab.serving.server import ApiServer


@pytest.fixture(scope="module")
def prompts():
    return []


@pytest.fixture(scope="module")
def url(prompts):
    def reply(requests):
        prompts.extend(request.messages for request in requests)
        return [Reply("Seen.")] * len(requests)

    with served(FunctionActor(reply)) as url:
        yield url


def through_chat(url, first, second):
    def part(source):
        return {"type": "image_url", "image_url": {"url": source}}

    call = {"id": "a", "type": "function", "function": {"name": "photo", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Look:"}, part(first)]},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [part(second)]},
    ]
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key")
    client.chat.completions.create(model="any", messages=messages)


def through_responses(url, first, second):
    def part(source):
        return {"type": "input_image", "image_url": source, "detail": "auto"}

    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Look:"}, part(first)]},
        {"type": "function_call", "call_id": "a", "name": "photo", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [part(second)]},
    ]
    openai.OpenAI(base_url=f"{url}/v1", api_key="key").responses.create(model="any", input=items)


def through_messages(url, first, second):
    def part(source):
        inline = {"type": "base64", "media_type": "image/png", "data": source.partition(",")[2]}
        return {
            "type": "image",
            "source": inline if "," in source else {"type": "url", "url": source},
        }

    call = {"type": "tool_use", "id": "a", "name": "photo", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": [part(second)]}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Look:"}, part(first)]},
        {"role": "assistant", "content": [call]},
        {"role": "user", "content": [result]},
    ]
    client = anthropic.Anthropic(base_url=url, api_key="key")
    client.messages.create(model="any", max_tokens=9, messages=messages)


APIS = pytest.mark.parametrize("send", [through_chat, through_responses, through_messages])


@APIS
def test_every_api_gives_the_same_prompt(url, prompts, send):
    send(url, RED.to_data_url(), BLUE.to_data_url())
    assert [pieces_of(each["content"]) for each in prompts[-1]] == [["Look:", RED], [""], [BLUE]]


@APIS
def test_an_address_a_path_and_a_bad_file_are_refused(url, send, tmp_path):
    (tmp_path / "red.png").write_bytes(RED.png)
    with serving(lambda _: RED.png) as host:
        causes = {
            f"{host.url}/red.png": "never fetches",
            str(tmp_path / "red.png"): "not valid base64",
            f"data:image/png;base64,{b64(RED.png[:50])}": "corrupt",
            f"data:image/png;base64,{b64(claiming(5000))}": "5000x5000",
        }
        for source, cause in causes.items():
            with pytest.raises((openai.BadRequestError, anthropic.BadRequestError), match=cause):
                send(url, RED.to_data_url(), source)
    assert not host.requests


def test_an_address_is_not_passed_on_to_the_server_behind():
    model = ChatModel(Batcher(always("Seen."), ThreadPoolExecutor(1)), TOOLS, 99)
    with serving(lambda _: completion("Relayed.")) as behind:
        relay = Relay("vLLM", f"{behind.url}/v1")
        session = DeployedSession(model, "policy", {}, relay, ReplyLimits(99, 9), print)
        with closing(ApiServer(lambda _: session)) as server:
            statuses = []
            for route in ("/v1/chat/completions", "/tokenize"):
                for source in (f"{behind.url}/red.png", RED.to_data_url()):
                    content = [{"type": "image_url", "image_url": {"url": source}}]
                    body = {"messages": [{"role": "user", "content": content}], "logprobs": True}
                    statuses.append(httpx.post(server.url + route, json=body).status_code)
    assert (statuses, len(behind.requests)) == ([400, 200, 400, 200], 2)


def test_stored_responses_are_limited_by_the_size_of_their_pictures(monkeypatch):
    monkeypatch.setattr(responses, "_MAX_STORED_IMAGE_BYTES", len(RED.to_data_url()))
    store, part = responses.ResponseStore(), {"type": "input_image", "image_url": RED.to_data_url()}
    for name in "ab":
        store.save({"input": [{"role": "user", "content": [part]}]}, {"id": name, "output": []})
    assert len(store.with_history({"input": "?", "previous_response_id": "b"})["input"]) == 2
    with pytest.raises(ApiError, match="not found"):
        store.with_history({"input": "?", "previous_response_id": "a"})


def test_an_agents_pictures_are_recorded_and_a_bad_one_is_no_loss(tmp_path):
    env = {"run": f"{picture_helpers.__file__}:name_the_colour"}
    tasks = [
        Task.of(colour="red"),
        Task.of(url="data:image/png;base64,AAAA"),
        Task.of(colour="blue"),
    ]
    sections = {"rollout": {"max_error_share": 1.0}, "workers": {"episodes": 1}}
    with agent_builder(tmp_path, env, **sections) as build:
        red, broken, blue = build.episode_source().rollout(always("red"), tasks, 1, 0)
    assert [group.episodes[0].success for group in (red, blue)] == [True, False]
    first, second = (group.episodes[0].turns[0] for group in (red, blue))
    assert (first.observation, first.images[0].to_pil().getpixel((0, 0))) == (
        "Colour?",
        (255, 0, 0),
    )
    assert first.state_key != second.state_key
    assert "a picture is corrupt" in broken.errors[0].error
