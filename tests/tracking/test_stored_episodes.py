"""What is stored of an episode, what is said to have gone wrong in it, and `trimtab episodes`."""

import json
from dataclasses import replace
from functools import cache

import pytest

from helpers import DESK, DESK_TASK, make_episode, rollouts_for, scripted
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tool_calls import write_calls
from trimtab.episodes import Episode, Group, StopReason, Task, ToolCall, Turn
from trimtab.errors import DataError
from trimtab.tracking.causes import is_error
from trimtab.tracking.stored_episodes import read_stored, to_stored, write_stored
from trimtab.tracking.transcripts import new_messages
from workspaces import call_here, refusal_here

LOOK, MISS = (write_calls("", [ToolCall("look_up", {"order": order})]) for order in ("A1", "B2"))
SETTLE = write_calls("", [ToolCall("settle", {"order": "A1", "refund": True})])
DECLINE = SETTLE.replace("true", "false")


@cache
def desk():
    prompt = PromptSettings(format="tools", history="all")
    return rollouts_for(DESK, prompt, max_turns=4, max_error_share=1)


def play(*replies):
    return desk().rollout_one(scripted(*replies), DESK_TASK, 0)


def store(episode, with_text=True, model="rl", task=DESK_TASK):
    (stored,) = to_stored([Group(task, (episode,))], with_text, model)
    return stored


def causes(episode):
    return list(map(str, store(episode).causes))


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ([LOOK, SETTLE], []),
        ([MISS, SETTLE], ["tool_error:look_up"]),
        ([LOOK + MISS, DECLINE], ["tool_error:look_up"]),
        ([LOOK, DECLINE], ["wrong_result"]),
        (["<tool_call>{", DECLINE], ["invalid_format"]),
        ([LOOK.replace("look_up", "nothing"), DECLINE], ["invalid_format"]),
        ([LOOK] * 4, ["repeated_action"]),
        (["Hello.", LOOK, LOOK, LOOK], ["repeated_action"]),
        ([MISS] * 4, ["tool_error:look_up"]),
        (["Hello.", "Hi.", "Well.", "So."], ["turn_limit"]),
    ],
)
def test_the_causes_of_real_episodes(replies, expected):
    assert causes(play(*replies)) == expected


def test_a_tool_that_raises_is_named_and_its_episode_is_not_scored():
    broken = Task.of(order="A1", days_ago=3, opening="It has no item.")
    (stored,) = to_stored(desk().rollout(scripted(LOOK), [broken], 1, 0), True)
    assert [str(cause) for cause in stored.causes] == ["tool_error:look_up"]
    assert "KeyError" in stored.causes[0].example
    assert not stored.is_scored


def test_a_cut_reply_is_not_also_called_invalid():
    episode = play("<tool_call>{", DECLINE)
    cut = replace(episode.turns[0], stop_reason=StopReason.REPLY_LIMIT)
    assert causes(replace(episode, turns=(cut, episode.turns[1]))) == ["reply_limit"]


@pytest.mark.parametrize(
    ("stop", "expected"), [(StopReason.ERROR, "env_error"), (StopReason.DONE, "agent_error")]
)
def test_an_episode_without_a_turn_is_stored(stop, expected):
    assert causes(Episode("task", (), stop, False, 0, "OSError: gone")) == [expected]


def test_an_agents_results_are_found_by_id_and_past_its_other_requests():
    tools = tuple({"type": "function", "function": {"name": name}} for name in "ab")
    calls = [ToolCall("a", {"x": 1}), ToolCall("b")]
    listed = [
        {"id": call.name, "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        for call in calls
    ]
    opening = ({"role": "system", "content": "Help."}, {"role": "user", "content": "Go."})
    answered = (
        *opening,
        {"role": "assistant", "content": None, "tool_calls": listed},
        {"role": "tool", "tool_call_id": "b", "content": [{"type": "text", "text": "Error: 503"}]},
        {"role": "tool", "tool_call_id": "a", "content": "Fine."},
    )
    requests = [opening, ({"role": "user", "content": "Summarise."},), answered]
    replies = [write_calls("", calls), "A summary.", "Sorry."]
    turns = tuple(
        Turn(messages, "", "", reply, (reply,), {}, True, tools=tools)
        for messages, reply in zip(requests, replies, strict=True)
    )
    stored = store(Episode("task", turns, StopReason.DONE, False, 0))
    assert [call.result for call in stored.turns[0].calls] == ["Fine.", "Error: 503"]
    assert list(map(str, stored.causes)) == ["tool_error:b"]
    assert list(map(tuple, stored.prompts())) == requests
    assert list(map(tuple, new_messages(stored))) == [*requests[:2], ()]


def agents_episode(*requests, tools=()):
    """Each request is a prompt's roles and texts, followed by the reply."""
    turns = []
    for *said, reply in requests:
        messages = tuple({"role": role, "content": text} for role, text in said)
        turns.append(Turn(messages, said[-1][1], "", reply, (reply,), {}, True, tools=tools))
    return store(Episode("task", tuple(turns), StopReason.DONE, False, 0))


def test_another_request_is_not_taken_for_a_result():
    ticket = "user", "Error: my app does not start"
    routed = agents_episode([("system", "Route."), ticket, "tech"], [ticket, "Restart it."])
    assert list(map(str, routed.causes)) == ["wrong_result"]
    tools, go = ({"function": {"name": "look_up"}},), ("user", "Go.")
    for following, result in (([ticket], None), ([go, ("assistant", LOOK), ticket], ticket[1])):
        stored = agents_episode([go, LOOK], [*following, "Done."], tools=tools)
        assert stored.turns[0].calls[0].result == result


def test_a_transcript_keeps_examples_summaries_and_a_question_that_is_asked_again():
    system, more = ("system", "Help."), ("user", "More.")
    stored = agents_episode(
        [system, more, "<think>Hm.</think> One."],
        [system, ("user", "2+2"), ("assistant", "4"), ("user", "3+3"), "6"],
        [system, ("user", "A summary."), more, ("assistant", "One."), more, "Two."],
    )
    assert [[each["content"] for each in messages] for messages in new_messages(stored)] == [
        ["Help.", "More."],
        ["2+2", "4", "3+3"],
        ["A summary.", "More."],
    ]


@pytest.mark.parametrize(
    "text",
    [
        "Error: no such table",
        "ERROR: x",
        "requests.ConnectionError: refused",
        "Error executing tool search: timeout",
        "An error occurred while running the tool. Please try again.",
        "Traceback (most recent call last):",
        '{"error": {"code": 503}}',
        '{"status": "error"}',
        "No such order.\n\nFix the errors and try again.",
    ],
)
def test_errors_are_recognised(text):
    assert is_error(text)


@pytest.mark.parametrize(
    "text", ["", "No error was found.", "Error rates fell.", '{"error": null}', "{", "Terror: 1986"]
)
def test_other_results_are_no_errors(text):
    assert not is_error(text)


def test_a_file_gives_back_every_prompt_and_any_text(tmp_path):
    episode = replace(play(MISS, "Ünï\u2028code", SETTLE), error="a lone \udc80")
    write_stored(path := tmp_path / "episodes.jsonl", [store(episode)])
    (stored,) = read_stored(path)
    assert stored == store(episode)
    assert list(map(tuple, stored.prompts())) == [turn.messages for turn in episode.turns]
    assert sum(len(turn.messages) for turn in stored.turns) == len(episode.turns[-1].messages)
    path.write_text(path.read_text().replace('"success"', '"other"'))
    with pytest.raises(DataError, match=r"damaged episode\. success"):
        read_stored(path)


def test_without_text_nothing_that_was_said_is_stored():
    replies = MISS, "secret reply", LOOK.replace("look_up", "secret_tool"), SETTLE
    episode = replace(play(*replies), error="secret error")
    said = ["secret", "B2", "no such order", "Refund, please", "support desk"]
    assert all(each in store(episode).to_json() for each in said)
    private = store(episode, with_text=False)
    assert not any(each in private.to_json() for each in said)
    assert list(map(str, private.causes)) == causes(episode)
    assert (private.reward, len(private.turns)) == (episode.total_reward, 4)


@pytest.fixture(scope="module")
def episodes():
    other = Task("other", {"type": "odd"})
    hostile = make_episode([0])
    hostile = replace(hostile, turns=(replace(hostile.turns[0], reply="\x1b[2J[bold]"),))
    return [
        store(play(LOOK, DECLINE), model="sft"),
        store(play(LOOK, SETTLE)),
        store(play(MISS, DECLINE)),
        store(hostile, task=other),
    ]


@pytest.fixture
def folder(tmp_path, episodes):
    write_stored(tmp_path / "reports/episodes.jsonl", episodes)
    return tmp_path


@pytest.mark.parametrize(
    ("flags", "count"),
    [
        ("", 3),
        ("--model base,SFT,rl", 4),
        ("--model base", 0),
        ("--failed", 2),
        ("--task other", 1),
        ("--type odd", 1),
        ("--cause tool_error", 1),
        ("--cause tool_error:look_up", 1),
        ("--search KETTLE", 1),
    ],
)
def test_the_command_filters(folder, flags, count):
    lines = call_here(folder, "episodes", "--json", *flags.split()).stdout.splitlines()
    assert len([json.loads(line)["task_id"] for line in lines]) == count
    assert f"{count} of " in call_here(folder, "episodes", *flags.split()).stderr


def test_the_command_lists_and_shows(folder):
    listed = call_here(folder, "episodes", "--failed")
    assert listed.stdout.splitlines()[1].split()[2:] == ["lost", "0", "2", "tool_error:look_up"]
    assert "2 failed: tool_error:look_up 1, wrong_result 1." in listed.stderr
    shown = call_here(folder, "episodes", "--task", DESK_TASK.id, "--failed").stdout
    assert shown.count("B2") == 1
    assert '[look_up returned] {"error": "no such order"}' in shown
    assert shown.count("no such order") == 1
    assert "[reply] \\x1b[2J[bold]" in call_here(folder, "episodes", "--show").stdout


def test_a_transcript_shows_what_followed_the_last_reply(tmp_path):
    episode = play(LOOK, LOOK, LOOK, MISS)
    write_stored(tmp_path / "reports/episodes.jsonl", [store(episode)])
    assert (
        '[ended with] {"error": "no such order"}'
        in call_here(tmp_path, "episodes", "--show").stdout
    )
    assert store(episode, with_text=False).ending == ""


def test_the_command_says_what_is_missing(folder):
    assert "Did you mean 'sft'?" in refusal_here(folder, "episodes", "--model", "stf")
    assert "no task 'nope'" in refusal_here(folder, "episodes", "--task", "nope")
    assert "Did you mean 'tool_error'?" in refusal_here(folder, "episodes", "--cause", "toolerror")
    assert "no iteration 3" in refusal_here(folder, "episodes", "--iteration", "3")
    (folder / "reports/episodes.jsonl").unlink()
    assert "has no evaluation" in refusal_here(folder, "episodes")
    (folder / "reports/evaluation.json").touch()
    assert "evaluate again without training" in refusal_here(folder, "episodes")
