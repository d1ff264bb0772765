"""The `collect` stage on a teacher and on logs."""

import json
import shutil

import pytest

from helpers import DESK, ROOT, tagged
from servers import completion, serving
from trimtab.datasets.storage import read_episodes
from trimtab.episodes import turns_of
from trimtab.errors import DataError, SettingsError
from workspaces import call, edit, make_workspace, read, run_stages

KEY = "sk-very-secret"


def teach_the_desk(request):
    last = request.body["messages"][-1]
    if last["role"] == "tool":
        order = json.loads(request.body["messages"][-2]["tool_calls"][0]["function"]["arguments"])
        name, arguments = (
            "settle",
            order | {"refund": json.loads(last["content"])["days_ago"] <= 30},
        )
    elif last["content"].startswith("It is"):
        name, arguments = "look_up", {"order": last["content"][6:10]}
    else:
        return completion("Your number?", reasoning_content=request.headers["Authorization"])
    function = {"name": name, "arguments": json.dumps(arguments)}
    return completion(None, tool_calls=[{"id": "1", "type": "function", "function": function}])


def test_a_teacher_is_never_paid_twice_and_its_key_is_stored_nowhere(tmp_path, monkeypatch):
    monkeypatch.setenv("THE_KEY", KEY)
    folder = make_workspace(
        tmp_path / "taught",
        env=DESK | {"tasks": str(ROOT / "examples/support_desk/tasks.jsonl")},
        prompt={},
        rollout={"max_prompt_tokens": 2000},
        collect={"source": "teacher", "teacher": {"model": "wise"}, "tasks": 10, "attempts": 1},
        sft={"engine": "torch", "epochs": 1},
        endpoints={"teacher": {"url": "http://127.0.0.1"}},
    )
    with serving(teach_the_desk) as server:
        address = {"url": server.url, "api_key_env": "THE_KEY"}
        edit(folder, "endpoints", teacher=address | {"max_calls": 25})
        with pytest.raises(SettingsError, match="max_calls"):
            run_stages(folder, "tasks", "collect")
        edit(folder, "endpoints", teacher=address)
        run_stages(folder, "collect", "validate_demos", "sft")
        edit(folder, "collect", min_score=0)
        run_stages(folder, "collect")
    assert len(server.requests) == 10 * 3
    assert server.requests[0].body["tools"][0]["function"]["name"] == "look_up"
    episodes = read_episodes(folder / "data/demos/episodes.parquet")
    assert [episode.success for episode in episodes] == [True] * 10
    assert KEY not in episodes[0].turns[0].reply
    assert not [
        path for path in folder.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()
    ]


def test_finished_episodes_are_kept_even_if_the_environment_never_repeats_itself(tmp_path):
    source = (ROOT / "examples/guess.py").read_text()
    (tmp_path / "mine.py").write_text(source.replace('"Guess."', "str(__import__('uuid').uuid4())"))
    collect = {"source": "teacher", "teacher": {"model": "wise"}, "replies": "react"}
    with serving(lambda _: completion("Thought: Low.\nAction: 0")) as server:
        folder = make_workspace(
            tmp_path / "taught",
            env={"name": f"{tmp_path}/mine.py:Guess"},
            rollout={"max_turns": 1},
            collect=collect | {"tasks": 10, "attempts": 1, "require_success": False},
            workers={"episodes": 1},
            endpoints={"teacher": {"url": server.url, "max_calls": 6}},
        )
        with pytest.raises(SettingsError, match="max_calls"):
            run_stages(folder, "tasks", "collect")
        run_stages(folder, "collect")
    assert len(server.requests) == 10
    turns = turns_of(read_episodes(folder / "data/demos/episodes.parquet"))
    assert [turn.reply for turn in turns] == ["<think>Low.</think><action>0</action>"] * 10


def test_logs_are_cloned_raw_or_imported_and_each_rejection_has_its_line(tmp_path):
    def log(question, reply="Action: up", **fields):
        said = [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
        return json.dumps({"messages": said, **fields}) + "\n"

    rejected = {
        "failed": log("Lost", success=False),
        "prompt_too_long": log("x" * 2000),
        "reply_too_long": log("Chatty", "Action: " + "x" * 99),
        "not_react": log("Plain", "Up, I think."),
    }
    folder = make_workspace(tmp_path / "logged", collect={"source": "logs", "logs": "logs.jsonl"})
    (folder / "logs.jsonl").write_text("".join([*rejected.values(), *map(log, "abcdefgh")]))
    with pytest.raises(DataError, match=r"bad_format.*collect.replies.*line 1"):
        run_stages(folder, "tasks", "collect")
    edit(folder, "collect", replies="react")
    run_stages(folder, "collect", "validate_demos")
    report = read(folder / "reports/rejected_logs.jsonl")
    assert [(each["line"], each["reason"]) for each in report] == [*enumerate(rejected, start=1)]
    raw = read_episodes(shutil.copy(folder / "data/demos/episodes.parquet", tmp_path))
    assert {(turn.messages[0]["content"], turn.reply) for turn in turns_of(raw)} == {
        ("Lake", tagged("up"))
    }

    call(folder, "trimtab", "import", "logs.jsonl", "--out", "logs.parquet", "--replies", "react")
    edit(folder, "collect", logs="logs.parquet", replies="as_is")
    run_stages(folder, "collect")
    assert read_episodes(folder / "data/demos/episodes.parquet") == raw
