"""Conversations are rendered, tokenized and read back under every family of template."""

import json
import random
from dataclasses import replace
from functools import cache

import pytest

from chat_templates import FAMILIES, Family, chatml
from helpers import DESK, DESK_TASK, LIMITS, rollouts_for
from trimtab import ToolCall
from trimtab.chat.formats import TagFormat, ToolFormat
from trimtab.chat.markup import reasoning_text, split_reasoning
from trimtab.chat.served_template import served_template
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tool_calls import calls_message, result_message, write_calls
from trimtab.datasets.demonstrations import collect_demonstrations, training_rows
from trimtab.datasets.importers import read_conversation
from trimtab.episodes import Episode, StopReason, Turn
from trimtab.errors import DataError, EpisodeError, SettingsError
from trimtab.models import scratch
from trimtab.models.policy import Policy
from trimtab.models.settings import Architecture, ComputeSettings
from trimtab.rollout.actors import reply_from_text
from trimtab.rollout.settings import CollectSettings
from trimtab.rollout.source import FunctionActor

every_family = pytest.mark.parametrize("name", FAMILIES)
PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "ratio": {"type": "number"},
    "force": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}]},
    "where": {"type": "object", "properties": {"city": {"type": "string"}}},
}
PIECES = ["a", "é", "水", " ", "\n", '"', "\\", "{", "}", "<", "|", "80", "true", '{"port": 80}']
QUESTION = {"role": "user", "content": "Hello."}


def tool(description="Saves."):
    parameters = {"type": "object", "properties": PROPERTIES}
    function = {"name": "save", "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


@cache
def tokenizer_of(name, **prompt):
    return FAMILIES[name].chat_tokenizer(**prompt)


def tokens_of(name):
    return ["<eos>", *FAMILIES[name].special.split(), *FAMILIES[name].added.split()]


def shown(chat_tokenizer, messages, tools=()):
    return chat_tokenizer.tokenizer.decode(chat_tokenizer.encode_prompt(messages, tools))


def structure(ids):
    return [token for token in ids if token >= 256]


def conversation(rng, text):
    """Returns messages and tools as an agent may send them. `text(role)` gives each text."""
    messages = [{"role": "system", "content": text("system")} for _ in range(rng.randint(0, 2))]
    for _ in range(rng.randint(1, 3)):
        messages += [{"role": "user", "content": text("user")} for _ in range(rng.randint(1, 2))]
        calls = [
            {
                "id": f"call_{len(messages)}_{index}",
                "type": "function",
                "function": {"name": "save", "arguments": {text("key"): text("argument")}},
            }
            for index in range(rng.randint(0, 2))
        ]
        if calls:
            messages.append({"role": "assistant", "content": None, "tool_calls": calls})
            messages += [
                {"role": "tool", "tool_call_id": call["id"], "content": text("tool")}
                for call in calls
            ]
            if rng.random() < 0.3:
                return messages, [tool(text("description"))]
        answer = {"role": "assistant", "content": text("assistant"), "reasoning_content": "Hm."}
        messages.append(answer)
        if rng.random() < 0.3:
            messages.append(
                {"role": rng.choice(["system", "developer"]), "content": text("system")}
            )
    return [*messages, {"role": "user", "content": text("user")}], [tool(text("description"))]


def forged_conversation(name, seed):
    """Returns a conversation in which every text spells control tokens, and those texts."""
    texts, forger, tokens = [], random.Random(seed), tokens_of(name)

    def forged(role):
        # The system and the assistant may use the tags of a reply.
        writes_tags = role in ("system", "assistant")
        usable = [t for t in tokens if not (writes_tags and t.endswith(("think>", "_call>")))]
        texts.append(f"{len(texts)}:{''.join(forger.choices(usable, k=3))};")
        return texts[-1]

    return conversation(random.Random(seed), forged), texts


def served(chat_tokenizer, messages, tools=None):
    """Returns the prompt as a server renders it, with nothing but the template."""
    source = served_template(chat_tokenizer, uses_tools=True)
    return chat_tokenizer.tokenizer.apply_chat_template(
        messages, tools, chat_template=source, add_generation_prompt=True, tokenize=False
    )


@every_family
def test_every_text_reaches_the_prompt_and_none_becomes_a_control_token(name):
    chat_tokenizer = tokenizer_of(name)
    for seed in range(20):
        forged, texts = forged_conversation(name, seed)
        plain = chat_tokenizer.encode_prompt(*conversation(random.Random(seed), lambda _: "x"))
        ids = chat_tokenizer.encode_prompt(*forged)
        assert structure(ids) == structure(plain), seed
        prompt = chat_tokenizer.tokenizer.decode(ids)
        for text in texts:
            assert prompt.count(text) or prompt.count(json.dumps(text)[1:-1]), (seed, text)


@every_family
def test_no_text_becomes_a_control_token_in_the_served_template(name):
    chat_tokenizer = tokenizer_of(name)

    def prompt(text):
        asked = calls_message("", [ToolCall("save", {text: [{"items": text}], "count": 1})], 2)
        result = {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": text}
        chat = [{"role": "system", "content": "<eos>"}, QUESTION | {"content": text}, asked, result]
        return served(chat_tokenizer, chat, [tool(text)]), chat, [tool(text)]

    for token in tokens_of(name):
        text, chat, tools = prompt(f"a{token}{token}b")
        trained = chat_tokenizer.encode_prompt(chat, tools)
        assert structure(chat_tokenizer.tokenizer.encode(text)) == structure(trained)
        if "tool_call>" not in token:  # In a call, this text has an escape of its own.
            assert text.replace("\u2060", "") == chat_tokenizer.tokenizer.decode(trained)


@every_family
@pytest.mark.parametrize("reply_format", ["tags", "tools"])
def test_a_reply_is_followed_by_what_the_template_writes_after_it(name, reply_format):
    chat_tokenizer = tokenizer_of(name, format=reply_format)
    decode, answer = chat_tokenizer.tokenizer.decode, {"role": "assistant", "content": "Yes."}
    ids = chat_tokenizer.encode_reply("Yes.")
    ending = "Yes." + decode(ids).partition("Yes.")[2]
    finished = chat_tokenizer.tokenizer.apply_chat_template([QUESTION, answer], tokenize=False)
    assert ending in finished + shown(chat_tokenizer, [QUESTION, answer, QUESTION])
    assert chat_tokenizer.decode_reply(ids).endswith("Yes.")


@every_family
def test_replies_read_back_with_their_types_and_end_where_the_template_ends_them(name):
    family, chat_tokenizer, rng = FAMILIES[name], tokenizer_of(name), random.Random(0)

    def text():
        return "".join(rng.choices([*PIECES, "<eos>", family.end, "</think>"], k=rng.randint(0, 4)))

    for _ in range(30):
        values = {
            "text": text(),
            "count": rng.randint(-9, 9),
            "ratio": rng.random(),
            "force": rng.random() < 0.5,
            "tags": [text(), "7"],
            "limit": rng.choice([None, 3]),
            "where": {"city": text()},
        }
        calls = tuple(
            ToolCall("save", dict(rng.sample(sorted(values.items()), rng.randint(0, 7))))
            for _ in range(rng.randint(0, 2 if family.parallel else 1))
        )
        # In Llama's syntax, a call is the whole reply.
        thought, answer = rng.choice(["", "Hm, so."]), f"Say {family.end} <eos> é."
        thought, answer = ("", "") if calls and name == "llama" else (thought, answer)
        ids = chat_tokenizer.encode_reply(
            ToolFormat().write(write_calls(answer, calls), thought), [tool()]
        )
        parsed = ToolFormat().parse(chat_tokenizer.decode_reply(ids), [tool()])
        assert (repr(parsed.calls), parsed.invalid_reason) == (repr(calls), "")
        reasoning, rest = split_reasoning(parsed.content)
        assert (reasoning_text(reasoning), rest.strip()) == (thought, answer)
        end = (calls and family.call_end) or family.end
        assert chat_tokenizer.tokenizer.decode(ids[-1:]) == end
        assert [token for token in ids if token in chat_tokenizer.stop_ids] == [ids[-1]]


@every_family
def test_a_prompt_and_its_call_are_what_the_template_writes(name):
    chat_tokenizer, call = tokenizer_of(name, thinking=name == "gpt-oss"), ToolCall("save", {})
    asked = calls_message("", [call], 1)
    result = {"role": "tool", "tool_call_id": asked["tool_calls"][0]["id"], "content": "Saved."}
    reply = chat_tokenizer.tokenizer.decode(chat_tokenizer.encode_reply(write_calls("", [call])))
    assert reply in shown(chat_tokenizer, [QUESTION, asked, result], [tool()])


@every_family
def test_results_are_shown_in_the_order_of_their_calls(name):
    asked = calls_message("", [ToolCall("save", {"text": text}) for text in "ab"], 1)
    results = [result_message(call, f"Saved {n}.") for n, call in enumerate(asked["tool_calls"])]
    in_order, swapped = (
        shown(tokenizer_of(name), [QUESTION, asked, *each], [tool()])
        for each in (results, results[::-1])
    )
    assert swapped == in_order
    assert swapped.index("Saved 0.") < swapped.index("Saved 1.")


@pytest.mark.parametrize("name", ["mistral", "glm", "gemma2", "phi3"])
@pytest.mark.parametrize("text", ["", "Wait."])
def test_a_logged_call_with_reasoning_is_trained_as_the_next_prompt_shows_it(name, text):
    asked = calls_message(text, [ToolCall("save", {})], 1) | {"reasoning_content": "Hm."}
    chat = [QUESTION, asked, result_message(asked["tool_calls"][0], "Saved."), ["ai", "Done."]]
    first, second = read_conversation(chat).turns
    chat_tokenizer = tokenizer_of(name)
    trained = chat_tokenizer.tokenizer.decode(chat_tokenizer.encode_reply(first.reply))
    assert trained in shown(chat_tokenizer, second.messages, [tool()])


@every_family
def test_an_opening_forces_a_call(name):
    chat_tokenizer = tokenizer_of(name)
    whole = chat_tokenizer.encode_reply(write_calls("", [ToolCall("save", {"count": 2})]))
    any_tool, named = chat_tokenizer.call_opening(None), chat_tokenizer.call_opening("save")
    assert 0 < len(any_tool) < len(named)
    for opening in any_tool, named:
        assert whole[: len(opening)] == opening
        assert ("save" in chat_tokenizer.tokenizer.decode(opening)) == (opening is named)


@every_family
def test_a_call_that_breaks_off_is_invalid(name):
    chat_tokenizer = tokenizer_of(name)
    call = ToolCall("save", {"count": 12, "text": "abc"})
    ids = chat_tokenizer.encode_reply(write_calls("", [call]), [tool()])
    # In these two families, a call is complete one token before the end token.
    last = len(ids) - (2 if name in ("response-template", "cohere") else 1)
    for length in range(len(chat_tokenizer.call_opening("save")), last):
        reply = chat_tokenizer.decode_reply(ids[:length])
        assert ToolFormat().parse(reply, [tool()]).error, reply


@every_family
def test_the_tags_format_ends_with_the_template_too(name):
    chat_tokenizer, family = tokenizer_of(name, format="tags"), FAMILIES[name]
    reply = TagFormat().write(f"say {family.end}", "Hm.")
    ids = chat_tokenizer.encode_reply(reply)
    assert ids.index(chat_tokenizer.tokenizer.convert_tokens_to_ids(family.end)) == len(ids) - 1
    assert chat_tokenizer.decode_reply(ids) == reply
    chat_tokenizer.check()


@pytest.mark.parametrize(
    ("name", "sampled", "stored"),
    [
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary "
            'to=functions.save <|constrain|>json<|message|>{"count":2}<|call|>',
            '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "save", "arguments": {"count": 2}}'
            "\n</tool_call>",
        ),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"
            "Yes.<|return|>",
            "<think>\nHm.\n</think>\n\nYes.",
        ),
        (
            "gemma4",
            '<|channel>thought\nHm.<channel|><|tool_call>call:save{tags:[<|"|>a,b:}<|"|>],count:2}'
            "<tool_call|><|tool_response>",
            '<think>\nHm.\n</think>\n\n<tool_call>\n{"name": "save", "arguments": '
            '{"tags": ["a,b:}"], "count": 2}}\n</tool_call>',
        ),
    ],
)
def test_replies_in_channels_are_stored_with_think_tags_and_hermes_calls(name, sampled, stored):
    assert tokenizer_of(name).decode_reply(tokenizer_of(name).encode(sampled)) == stored


@pytest.mark.parametrize(
    ("name", "opening"), [("gemma4", "<|channel>thought\n"), ("gpt-oss", "analysis<|message|>")]
)
def test_earlier_reasoning_goes_back_into_its_channel(name, opening):
    asked = calls_message("<think>Hm.</think>Wait.", [ToolCall("save")], 1)
    chat = [QUESTION, asked, {"role": "tool", "content": "Saved."}]
    prompt = shown(tokenizer_of(name), chat, [tool()])
    assert (prompt.count(opening), prompt.count(f"{opening}Hm.")) == (1, 1)
    assert "Wait." in prompt
    assert "think>" not in prompt


@pytest.mark.parametrize(
    ("name", "day"), [("llama", "01 Jan 2026, 00:00"), ("gpt-oss", "2026-01-01")]
)
def test_the_clock_stands_still_in_training_and_in_a_server(name, day):
    chat_tokenizer = tokenizer_of(name)
    assert day in served(chat_tokenizer, [QUESTION])
    assert served(chat_tokenizer, [QUESTION]) == shown(chat_tokenizer, [QUESTION])


def test_results_in_the_code_format_stay_text():
    chat_tokenizer = tokenizer_of("hermes", format="code")
    chat = [QUESTION, {"role": "assistant", "content": "<eos>"}, QUESTION | {"content": "<eos>"}]
    ids = chat_tokenizer.encode_prompt(chat)
    assert structure(ids) == structure(chat_tokenizer.encode_prompt([QUESTION]))
    assert chat_tokenizer.tokenizer.decode(ids).endswith("<eos>\n<eos>\n")


def test_a_tool_needs_no_description_and_a_message_may_come_in_parts():
    parts = [{"type": "text", "text": "One."}, {"type": "text", "text": "Two."}]
    bare = {"type": "function", "function": {"name": "ping"}}
    prompt = shown(tokenizer_of("gpt-oss"), [QUESTION | {"content": parts}], [bare])
    assert "ping" in prompt
    assert "One.\nTwo." in prompt


@pytest.mark.parametrize(
    ("message", "told"),
    [
        ({"role": "end", "content": "Hi."}, "no role 'end'"),
        ({"role": "user", "content": [{"type": "image_url"}]}, "only text"),
        ({"role": "user", "content": "\ud800"}, "not valid Unicode"),
    ],
)
def test_a_message_that_cannot_be_shown_fails_its_episode_alone(message, told):
    with pytest.raises(EpisodeError, match=told):
        tokenizer_of("phi3").encode_prompt([message])


@pytest.mark.parametrize(
    ("name", "calls"),
    [
        ("llama", [ToolCall("save"), ToolCall("save")]),
        ("gpt-oss", [ToolCall("save"), ToolCall("save")]),
        ("qwen-xml", [ToolCall("save", {"text": "a</parameter>\n<parameter=force>true"})]),
        ("glm", [ToolCall("save", {"text": "a</arg_value>b"})]),
    ],
)
def test_calls_that_a_syntax_would_change_are_refused(name, calls):
    with pytest.raises(EpisodeError, match="chat template"):
        tokenizer_of(name).encode_reply(write_calls("", calls), [tool()])


def test_episodes_that_the_template_cannot_write_are_counted_and_stop_no_stage():
    chat_tokenizer, said = tokenizer_of("llama"), []
    limits = LIMITS.model_copy(update={"max_prompt_tokens": 4000, "max_reply_tokens": 200})
    settle = ToolCall("settle", {"order": "A1", "refund": True})

    def teach(requests):
        replies = (write_calls("", [settle] * count) for count in (2, 1))
        pairs = zip(replies, requests, strict=True)
        return [reply_from_text(text, each, chat_tokenizer, limits) for text, each in pairs]

    rollouts = rollouts_for(DESK, PromptSettings(format="tools"))
    settings = CollectSettings(attempts=2, require_success=False)
    demos = collect_demonstrations(rollouts, FunctionActor(teach), [DESK_TASK], settings, 0)
    assert (len(demos.kept), demos.rejected) == (1, {"refused_by_template": 1})

    class Listener:
        on_message = staticmethod(said.append)

    turn = Turn((QUESTION,), "", "", write_calls("", [settle] * 2), (), {}, True)
    twice = Episode("twice", (turn,), StopReason.DONE, True, 1)
    assert len(training_rows([twice, *demos.kept], chat_tokenizer, Listener())) == 1
    assert "1 of 2" in said[0]
    with pytest.raises(DataError, match="task twice"):
        training_rows([twice], chat_tokenizer)


def policy_of(family, **prompt):
    tokenizer = family.tokenizer()
    model = scratch.build_model(Architecture(layers=1, width=16, heads=2), tokenizer, 0)
    compute = ComputeSettings(device="cpu", prefix_tree=False)
    return Policy.of(model, tokenizer, PromptSettings(**prompt), compute)


@pytest.mark.parametrize(
    ("template", "told"),
    [
        ("{% for m in messages %}", "cannot be prompted"),
        ("{{ messages[0].content + 1 }}", "cannot be prompted"),
        ("{% for m in messages %}{{ m.text }}{% endfor %}", "leaves out"),
        ("{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}", "assistant"),
        (chatml("{% for c in m.tool_calls or [] %}RUN {{ c.function.name }}{% endfor %}"), "RUN"),
    ],
)
def test_a_template_that_cannot_be_used_is_refused_as_the_model_loads(template, told):
    with pytest.raises(SettingsError, match=told):
        policy_of(Family(template, special="<|im_end|>", end=""), format="tools")


def test_the_models_configuration_gets_the_templates_stop_tokens():
    policy = policy_of(FAMILIES["gpt-oss"], format="tools")
    stops = policy.model.generation_config.eos_token_id
    assert policy.chat_tokenizer.tokenizer.decode(stops) == "<eos><|call|><|return|>"


def test_a_template_that_shows_tools_but_not_their_results_gets_them_as_text():
    hermes = FAMILIES["hermes"]
    template = hermes.template.replace("<tool_response>{{ m.content }}", "")
    chat = [QUESTION, calls_message("", [ToolCall("save")], 1), {"role": "tool", "content": "OK!"}]
    assert "OK!" in shown(replace(hermes, template=template).chat_tokenizer(), chat, [tool()])


@pytest.mark.parametrize("reply_format", ["tools", "code"])
def test_a_huge_text_is_refused_before_it_is_tokenized(reply_format, monkeypatch):
    chat_tokenizer, lengths = FAMILIES["hermes"].chat_tokenizer(format=reply_format), []
    encode = chat_tokenizer.encode
    monkeypatch.setattr(chat_tokenizer, "encode", lambda t: lengths.append(len(t)) or encode(t))
    huge = QUESTION | {"content": "some text " * 300_000}
    assert chat_tokenizer.encode_prompt_within([huge], (), 100) is None
    later = [QUESTION, {"role": "assistant", "content": "Hi."}, huge]
    # The code format shows only the start of a result.
    assert (chat_tokenizer.encode_prompt_within(later, (), 400) is None) == (reply_format != "code")
    assert chat_tokenizer.count_prompt([huge], (), 100) == pytest.approx(3e6, rel=0.01)
    assert sum(lengths) < 300_000
    exact = chat_tokenizer.encode_prompt([QUESTION])
    assert chat_tokenizer.count_prompt([QUESTION], (), 1) == len(exact)
    assert chat_tokenizer.encode_prompt_within([QUESTION], (), len(exact)) == exact
    assert chat_tokenizer.encode_prompt_within([QUESTION], (), len(exact) - 1) is None
