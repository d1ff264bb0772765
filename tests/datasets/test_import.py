import gzip
import json
import subprocess
import sys
from unittest.mock import Mock

import pandas as pd
import pytest

from helpers import DESK, ROOT, shared_data
from qwen import write_small_qwen
from trimtab.chat.formats import TagFormat, ToolFormat
from trimtab.datasets.importers import import_logs, read_conversation
from trimtab.datasets.records import MAX_CHARACTERS, RecordError
from trimtab.datasets.storage import read_episodes
from trimtab.episodes import turns_of
from trimtab.serving.anthropic_messages import read_request
from workspaces import call, call_here, make_workspace, read, refusal_here

CALL = {"name": "weather", "arguments": '{"city": "Oslo"}'}
TOOL = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {}}}}
OPENAI = {
    "tools": [{"type": "function", "function": TOOL}],
    "messages": [
        {"role": "system", "content": "Help."},
        {"role": "user", "content": [{"type": "text", "text": "Cold?"}]},
        {"role": "assistant", "content": None, "tool_calls": [{"id": "x", "function": CALL}]},
        {"role": "tool", "tool_call_id": "x", "content": "-3"},
        {"role": "assistant", "content": "Yes.", "weight": 0},
    ],
}
SHAREGPT = {
    "System": "Help.",
    "Tools": json.dumps([TOOL]),
    "Conversations": [
        {"From": "Human", "Value": "Cold?", "loss": None},
        {"from": "function_call", "value": json.dumps(CALL), "loss": True},
        {"from": "observation", "value": -3},
        {"from": "GPT ", "value": "Yes.", "loss": "False"},
    ],
}


def chat(question, answer="Yes."):
    return {
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer},
        ]
    }


def api_call(*texts, answer="Yes.", finish_reason="stop"):
    roles = ("user", "assistant") * len(texts)
    choice = {"message": {"role": "assistant", "content": answer}, "finish_reason": finish_reason}
    messages = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]
    return {"request": {"messages": messages}, "response": {"choices": [choice]}}


def with_notes(tmp_path, *records):
    """Returns the episodes, which must be all that the records give, and the messages."""
    (path := tmp_path / "logs.jsonl").write_text("\n".join(map(json.dumps, records)))
    callback = Mock()
    episodes = [episode for _, episode in import_logs(path, None, callback)]
    notes = [each.args[0].replace(str(path), "FILE") for each in callback.on_message.call_args_list]
    return episodes, notes


def imported(path, content):
    path.write_bytes(content)
    return list(import_logs(path, None))


def test_openai_and_sharegpt_logs_give_the_same_episode_with_calls_and_loss_flags():
    episode = read_conversation(OPENAI)
    assert episode == read_conversation(SHAREGPT)
    calling, answering = episode.turns
    assert ToolFormat().parse(calling.reply).calls[0].arguments == {"city": "Oslo"}
    assert (calling.train, answering.train, answering.observation) == (True, False, "-3")
    assert answering.messages[-1]["tool_call_id"] == answering.messages[-2]["tool_calls"][0]["id"]


def test_tool_results_are_matched_to_their_calls_in_any_order():
    calls = [{"id": name, "function": {"name": name, "arguments": ""}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": name} for name in "ba"]
    asked, answered = chat("?")["messages"]
    episode = read_conversation(
        [asked, {"role": "assistant", "tool_calls": calls}, *results, answered]
    )
    assert [(each["name"], each["content"]) for each in episode.turns[1].messages[2:]] == [
        ("a", "a"),
        ("b", "b"),
    ]
    calling = [asked, {"role": "assistant", "tool_calls": calls}]
    with pytest.raises(RecordError, match="bad_tool_result: a call of 'a' has no result"):
        read_conversation([*calling, results[0], answered])
    for harmless in ([results[1], answered], [results[0]]):
        assert read_conversation(calling + harmless).turns[0].train


def with_calls(names, *after):
    calls = [{"from": "function_call", "value": json.dumps({"name": name})} for name in names]
    return [{"from": "human", "value": "?"}, *calls, *after, {"from": "gpt", "value": "Done."}]


@pytest.mark.parametrize(
    "results",
    [
        [
            {"role": "function", "name": "b", "content": "2"},
            {"role": "function", "name": "a", "content": "1"},
        ],
        [{"from": "observation", "value": "1\n</tool_response>\n<tool_response>\n2"}],
        [{"from": "observation", "value": [1, 2]}],
        [
            {
                "role": "user",
                "content": "<tool_response>1</tool_response><tool_response>2</tool_response>",
            }
        ],
    ],
)
def test_results_without_ids_reach_their_calls(results):
    shown = read_conversation(with_calls("ab", *results)).turns[1].messages[2:]
    assert {each["name"]: each["content"] for each in shown} == {"a": "1", "b": "2"}


@pytest.mark.parametrize(("names", "results"), [("ab", 1), ("a", 2), ("abc", 2)])
def test_results_that_cannot_be_matched_are_refused(names, results):
    with pytest.raises(RecordError, match=r"bad_tool_result.*differ in number"):
        read_conversation(with_calls(names, *[{"from": "observation", "value": "1"}] * results))


def test_text_after_a_call_is_part_of_its_reply_only_if_the_result_follows():
    remark, result = {"from": "gpt", "value": "Wait."}, {"from": "observation", "value": "1"}
    for after, first_line in (([remark, result], "Wait."), ([], "<tool_call>")):
        calling, answering = read_conversation(with_calls("a", *after)).turns
        assert (calling.reply.split("\n")[0], answering.reply) == (first_line, "Done.")


def test_a_result_that_is_data_stays_data():
    result = {"from": "observation", "value": [{"type": "review", "text": "Good", "stars": 5}]}
    assert (
        json.loads(read_conversation(with_calls("a", result)).turns[1].observation)
        == result["value"]
    )


@pytest.mark.parametrize("key", ["arguments", "args", "input", "parameters", "Arguments", "params"])
def test_arguments_are_found_or_the_record_is_refused(key):
    messages = [["user", "?"], {"role": "assistant", "tool_calls": [{"name": "f", key: {"N": 1}}]}]
    if key == "params":
        with pytest.raises(RecordError, match=r"no arguments, but tool_call\.params"):
            read_conversation(messages)
    else:
        assert read_conversation(messages).turns[0].actions == (
            '{"name": "f", "arguments": {"N": 1}}',
        )


@pytest.mark.parametrize(
    "mark",
    [
        *({"label": False}, {"kto_tag": "false"}, {"Weight": 0}, {"weight": "0.0"}, {"loss": "no"}),
        *(
            {"train": False},
            {"training": False},
            {"trainable": False},
            {"loss_scale": 0},
            {"loss_mask": 0},
            {"masked": True},
        ),
    ],
    ids=str,
)
def test_a_mark_keeps_a_reply_or_a_record_out_of_training(mark):
    question, answer = chat("?")["messages"]
    turns = read_conversation([question, answer | mark, question, answer]).turns
    assert [turn.train for turn in turns] == [False, True]
    with pytest.raises(RecordError, match="marked_bad"):
        read_conversation(chat("?") | mark)


def test_each_ignored_field_is_named_once(tmp_path):
    question, answer = chat("?")["messages"]
    rated = {"messages": [question | {"name": "Ann"}, answer | {"weight": 2}], "approved": False}
    others = [chat(text) | {"label": "refund", "empty": None} for text in "ab"]
    episodes, notes = with_notes(tmp_path, rated, *others)
    assert len(episodes) == 3
    assert notes == ["Ignored these fields of FILE: approved, label, message.name, message.weight."]


def test_ids_and_outcomes_are_read_as_given(tmp_path):
    records = [chat("a") | {"task_id": 0, "reward": 0}, chat("b") | {"Task ID": 0.0}]
    episodes, notes = with_notes(tmp_path, *records)
    assert [(each.task_id, each.success) for each in episodes] == [("0", False), ("0", True)]
    assert notes[0].startswith("1 of the episodes have no success")
    (rejection,) = imported(tmp_path / "a", json.dumps(chat("?") | {"reward": -1e999}).encode())
    assert "its score is '-Infinity'" in rejection.details


def test_a_typed_score_is_read_and_a_missing_one_is_reported(tmp_path):
    scores = {"a": "\u22121.5", "b": "\uff10\uff0e\uff15", "c": float("nan")}
    records = [chat(text) | {"success": True, "score": score} for text, score in scores.items()]
    episodes, (note,) = with_notes(tmp_path, *records)
    assert [episode.score for episode in episodes] == [-1.5, 0.5, 1]
    assert note.startswith("1 of the episodes say whether they succeeded")


@pytest.mark.parametrize("name", ["", " ", "rooms\0", "rooms\nmore", "\x1b[32mrooms"])
def test_a_call_with_a_damaged_name_is_refused(name):
    with pytest.raises(RecordError, match=r"bad_tool_call.*cannot be a tool's name"):
        read_conversation(with_calls([name], {"from": "observation", "value": "1"}))


def test_a_comment_is_named_as_the_cause(tmp_path):
    (rejection,) = imported(tmp_path / "logs.jsonl", b"// Exported today.")
    assert "JSON has no comments" in rejection.details


def test_an_api_call_trains_only_on_its_own_response(tmp_path):
    example = ("Example?", "Like this.")
    episodes, notes = with_notes(
        tmp_path,
        api_call(*example, "A?", answer="Cut", finish_reason="length"),
        api_call(*example, "A?", "Cut", "Go on.", answer="Bad.") | {"label": False},
        api_call(*example, "A?", "Cut", "Go on.", "Bad.", "Again.", answer="Good."),
        api_call(*example, "A?", "Cut", "Go on.", "Bad.", "Again.", answer="A retry."),
    )
    assert [[(turn.reply, turn.train) for turn in each.turns] for each in episodes] == [
        [("Cut", False), ("Bad.", False), ("Good.", True)],
        [("A retry.", True)],
    ]
    assert [note.rpartition("because ")[2] for note in notes] == [
        "the log marks them so.",
        "they were cut off.",
    ]


def test_a_last_reply_in_a_request_is_a_prefill_only_where_the_api_continues_it():
    call = api_call("JSON?", '{"a":', answer=" 1}")
    (turn,) = read_conversation(call).turns
    assert (turn.messages[-1]["content"], turn.reply) == ('{"a":', " 1}")
    anthropic = {"response": {"role": "assistant", "content": " 1}", "stop_reason": "end_turn"}}
    vllm = {"request": call["request"] | {"continue_final_message": True}}
    for api in (anthropic, vllm):
        (turn,) = read_conversation(call | api).turns
        assert (turn.messages[-1]["content"], turn.reply) == ("JSON?", '{"a": 1}')


@pytest.mark.parametrize(
    "ending",
    [
        *({"finish_reason": why} for why in ("MAX_TOKENS", "SAFETY", "FinishReason.RECITATION")),
        *({"stop_reason": why} for why in ("pause_turn", "refusal")),
        *({"stopReason": why} for why in ("max_tokens", "guardrail_intervened")),
        {"done_reason": "length"},
    ],
    ids=str,
)
def test_a_reply_that_any_provider_cut_off_is_not_trained_on(ending):
    question, answer = chat("?")["messages"]
    for record in (
        [question, answer | {"response_metadata": ending}],
        {"messages": [question], "response": {"message": answer} | ending},
        {"messages": [question], "response": {"message": answer, "generation_info": ending}},
        {"prompt": "?", "completion": "Yes."} | ending,
    ):
        with pytest.raises(RecordError, match="truncated"):
            read_conversation(record)


def test_text_blocks_and_failed_results_give_the_prompt_that_the_model_server_gives():
    blocks = [{"type": "text", "text": text} for text in ("One", "Two")]
    use = {"type": "tool_use", "id": "x", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "x", "content": blocks, "is_error": True}
    messages = [*chat(blocks, [blocks[0], use, blocks[1]])["messages"], *chat([result])["messages"]]
    logged = read_conversation({"system": blocks, "messages": messages}).turns[1].messages
    assert logged == read_request({"system": blocks, "messages": messages[:-1]}).messages
    assert [each["content"] for each in logged] == ["One\nTwo"] * 3 + ["Error: One\nTwo"]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (chat("What is it?") | {"images": ["cat.jpg"]}, "bad_content"),
        (chat("<video>What is it?") | {"video": "cat.mp4"}, "bad_content"),
        ([{"role": "user", "content": "?", "images": ["AAAA"]}, ["ai", "A cat."]], "bad_content"),
        (chat("?", [{"text": "Bad", "train": False}, {"text": "Good"}]), "nothing_to_train"),
        (
            [["user", "?"], {"role": "ai", "content": "A", "train_detail": [{"train": 0}]}],
            "nothing",
        ),
        ({"request": {"input": "?", "prompt": {"id": "p"}}, "response": "A"}, "missing_history"),
    ],
)
def test_a_record_that_cannot_be_trained_as_it_was_meant_is_refused(record, reason):
    with pytest.raises(RecordError, match=reason):
        read_conversation(record)


def test_an_empty_list_of_images_and_a_containers_image_are_no_media():
    record = chat("?") | {"images": [], "image": "python:3.12"}
    assert read_conversation(record) == read_conversation(chat("?"))


def test_an_apis_bookkeeping_is_not_named_among_the_ignored_fields(tmp_path):
    call = api_call("?")
    call["request"] |= {"model": "m", "temperature": 0.7, "stop": ["."]}
    call["response"] |= {"created": 1, "object": "chat.completion", "usage": {"total_tokens": 2}}
    assert with_notes(tmp_path, call)[1] == ["Ignored these fields of FILE: request.stop."]


def test_a_session_id_joins_calls_that_share_no_history(tmp_path):
    calls = [api_call(text) | {"session_id": name} for text, name in ("a1", "b2", "c1")]
    episodes, _ = with_notes(tmp_path, *calls[:2], calls[2] | {"success": False})
    found = [([turn.observation for turn in each.turns], each.success) for each in episodes]
    assert found == [(["b"], True), (["a", "c"], False)]


@pytest.mark.slow
def test_show_prints_what_sft_trains_on_and_unlike_logs_of_a_task_pass_validation(tmp_path):
    env = DESK | {"tasks": f"{ROOT}/examples/support_desk/tasks.jsonl"}
    folder = make_workspace(
        tmp_path / "w",
        env=env,
        model={"name": str(write_small_qwen(tmp_path / "model"))},
        prompt={"system": "Help.", "history": "all"},
        rollout={"max_prompt_tokens": 4000},
        collect={"source": "logs", "logs": "logs.jsonl"},
    )
    records = [
        chat("Lost?") | {"success": False},
        *(chat(f"{n}?") | {"task_id": "t"} for n in range(9)),
    ]
    records[1]["messages"] += chat("More?", "word " * 2000)["messages"]
    (folder / "logs.jsonl").write_text(
        "\n".join(json.dumps(each | {"by": "me"}) for each in records)
    )
    words = ("import", "logs.jsonl", "--out", "demos.parquet", "--show", 2)
    shown = call_here(folder, *words).stdout
    assert "collect would reject line 1: failed" in shown
    assert shown.count("=== Task") == shown.count("=== Task t, line 2\n") == 1
    assert "<|user|>0?<|end|>\n<|assistant|>⟦Yes.<|end|>⟧" in shown
    said = [
        call_here(folder, "stage", name).output for name in ("tasks", "collect", "validate_demos")
    ]
    assert "Ignored these fields of logs.jsonl: by." in said[1]
    for output in (shown, said[1]):
        assert "line 2, reply 2: It is longer than rollout.max_reply_tokens." in output
    tokens = read_episodes(folder / "data/demos/episodes.parquet")[0].turns[0].tokens
    assert (
        f"{len(tokens.prompt + tokens.reply)} tokens, of which the {len(tokens.reply)} in" in shown
    )
    assert "--show needs a workspace" in refusal_here(tmp_path, *words)


def test_every_file_format_gives_the_same_episodes(tmp_path):
    rows = [chat("One?"), chat("Two?")]
    lines = "\r\n\r\n".join(map(json.dumps, rows)).encode("utf-8-sig")
    as_text = pd.DataFrame({"messages": [json.dumps(row["messages"]) for row in rows]})
    contents = [
        lines,
        gzip.compress(lines),
        json.dumps(rows, indent=1).encode(),
        pd.DataFrame(rows).to_parquet(),
    ]
    for content in [*contents, as_text.to_parquet(), as_text.to_csv(sep=";").encode()]:
        episodes = [episode for _, episode in imported(tmp_path / "logs", content)]
        assert episodes == list(map(read_conversation, rows))


@pytest.mark.parametrize(
    ("reply", "tagged"),
    [
        ("THOUGHT: Hm.\n ACTION: go to Bed 1", "<think>Hm.</think><action>go to Bed 1</action>"),
        ("Thought 2:\nA\nB\n\n**Action 2:**\nbuy[x]", "<think>A\nB</think><action>buy[x]</action>"),
        ("Action: look", "<think></think><action>look</action>"),
    ],
)
def test_react_replies_become_tags_in_later_prompts_too(reply, tagged):
    messages = [*chat("Ready?", "OK.")["messages"], *chat("Go.", reply)["messages"] * 2]
    turns = read_conversation(messages, TagFormat()).turns
    assert [turn.train for turn in turns] == [False, True, True]
    assert turns[1].reply == turns[2].messages[-2]["content"] == tagged


@pytest.mark.conformance
@pytest.mark.parametrize(
    ("name", "replies"),
    [
        *(("fireact_hotpotqa_messages.jsonl", kind) for kind in ("as_is", "react")),
        *(("agentinstruct_alfworld_webshop.json", kind) for kind in ("as_is", "react")),
        *(("glaive_toolcall_sharegpt.json", "as_is"), ("codeact.json", "as_is")),
    ],
)
def test_the_public_logs_import(tmp_path, name, replies):
    path, out = shared_data(f"trajectories/{name}"), tmp_path / "out.parquet"
    call_here(tmp_path, "import", path, "--out", out, "--replies", replies)
    episodes, reply_format = read_episodes(out), TagFormat() if replies == "react" else ToolFormat()
    report = tmp_path / "out.rejected.jsonl"
    rejected = read(report) if report.exists() else []
    assert {each["reason"] for each in rejected} <= {"duplicate"}
    assert len(episodes) + len(rejected) == len(read(path))
    assert all(
        reply_format.parse(turn.reply).well_formed for turn in turns_of(episodes) if turn.train
    )


def test_each_rejected_record_is_counted_with_its_line_and_reason(tmp_path):
    messages = chat("?")["messages"]
    bad = {
        "duplicate": json.dumps(chat("Fine?")),
        "not_json": '{"messages": [',
        "no_messages": "{}",
        "bad_shape": '{"messages": [1]}',
        "unknown_role": json.dumps({"messages": [{"role": "narrator", "content": ""}]}),
        "bad_content": json.dumps(chat([{"type": "image_url"}])),
        "bad_tool_call": json.dumps(
            [messages[0], {"role": "assistant", "function_call": {"name": "f", "arguments": "{"}}]
        ),
        "nothing_to_train": json.dumps([messages[0], messages[1] | {"loss": False}]),
        "bad_tool_result": json.dumps(
            [*messages, {"role": "tool", "tool_call_id": "x", "content": ""}]
        ),
        "marked_bad": json.dumps(chat("Bad?") | {"label": False}),
        "failed_call": json.dumps(api_call("?") | {"response": {"error": {"code": 429}}}),
        "truncated": json.dumps(api_call("?", finish_reason="length")),
        "streamed_response": json.dumps(
            api_call("?") | {"response": [{"object": "chat.completion.chunk"}]}
        ),
        "missing_history": json.dumps({"input": "?", "previous_response_id": "r", "output": "No."}),
        "not_utf8": json.dumps(chat("\ud800")),
        "too_deep": "[" * 100_000,
        "too_large": json.dumps(chat("x" * MAX_CHARACTERS)),
    }
    lines = [json.dumps(chat("Fine?")), "", *bad.values(), json.dumps(chat("Last?"))]
    (tmp_path / "logs.jsonl").write_text("\n".join(lines))
    output = call(tmp_path, "trimtab", "import", "logs.jsonl", "--out", "demos.parquet").stdout
    assert f"Rejected {len(bad)} records" in output
    rejected = read(tmp_path / "demos.rejected.jsonl")
    assert [(each["line"], each["reason"]) for each in rejected] == [*enumerate(bad, start=3)]
    assert len(read_episodes(tmp_path / "demos.parquet")) == 2


def test_a_rejection_in_a_json_list_has_its_line(tmp_path):
    *_, rejection = imported(tmp_path / "a.json", f"[\n{json.dumps(chat('?'))},\n\n  7\n]".encode())
    assert (rejection.line, rejection.reason) == (4, "bad_shape")


def test_a_failed_import_overwrites_nothing(tmp_path):
    def failed_import(source, out):
        return refusal_here(tmp_path, "import", source, "--out", out)

    (tmp_path / "good.json").write_text(json.dumps([chat("?")]))
    call_here(tmp_path, "import", "good.json", "--out", "out.parquet")
    (tmp_path / "cut.json").write_text(json.dumps([chat("a"), chat("b")])[:-5])
    (tmp_path / "huge.json").write_text('["' + "x" * 2 * MAX_CHARACTERS)
    (tmp_path / "none.json").write_text("[{}]")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "cut off" in failed_import("cut.json", "out.parquet")
    assert "too_large" in failed_import("huge.json", "out.parquet")
    assert "1 no_messages" in failed_import("none.json", "out.parquet")
    assert "No such file" in failed_import("absent.json", "out.parquet")
    assert "Choose another --out" in failed_import("good.json", "good.json")
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet"])
def test_memory_stays_flat_at_ten_times_the_input(tmp_path, kind):
    def peak_megabytes(count):
        frame, path = (
            pd.DataFrame(chat(f"{n} " * 1500) for n in range(count)),
            tmp_path / f"a.{kind}",
        )
        if kind == "parquet":
            frame.to_parquet(path)
        else:
            frame.to_json(path, orient="records", lines=kind == "jsonl")
        script = (
            f"from trimtab_flows.cli import main\n"
            f"assert not main(['import', '{path}', '--out', 'o'])\n"
            "print(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
        )
        return (
            int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path).split()[-1])
            / 1024
        )

    assert peak_megabytes(20_000) - peak_megabytes(2000) < 40  # The input grows by 160 MB.
