"""What an agent's calls become, and what its faults cost."""

import sys
import time

import httpx
import pytest

from agent_helpers import BEHAVIOURS, agent_builder, small_policy
from helpers import is_gone
from servers import completion, serving
from trimtab.algorithms.filters import RolloutBatch
from trimtab.callbacks import MessageList
from trimtab.episodes import StopReason, Task, episodes_of, turns_of
from trimtab.errors import SettingsError, TrimtabError
from trimtab.rollout.source import ActorWrapper, FunctionActor, Reply
from trimtab.training.metrics import token_accounting
from trimtab.utils.source_hash import hash_each_file

LIMITS = {"max_turns": 6, "max_prompt_tokens": 200, "max_reply_tokens": 6, "max_error_share": 1.0}
ECHO = FunctionActor(lambda requests: [Reply(f"Reply {each.seed}") for each in requests])


@pytest.fixture(scope="module")
def judge():
    with serving(lambda _: completion("Seven")) as server:
        yield server


@pytest.fixture(scope="module")
def build(tmp_path_factory, judge):
    env = {"run": f"{BEHAVIOURS}:run", "crash_reward": -1, "forward": {"judge-1": "judge"}}
    sections = {"rollout": LIMITS, "workers": {"episodes": 2, "timeout": 30}}
    sections["endpoints"] = {"judge": {"url": f"{judge.url}/v1"}}
    with agent_builder(tmp_path_factory.mktemp("state"), env, MessageList(), **sections) as build:
        yield build


@pytest.fixture(scope="module")
def model(build):
    return build.actor(small_policy(), 1.0)


def play(build, do, actor=ECHO, **task):
    return build.episode_source().rollout_one(actor, Task.of(do=do, **task), 0)


def said(build, part):
    return [text for text in build.callback.texts if part in text]


def questions(episode):
    return [turn.messages[-1]["content"] for turn in episode.turns]


def test_an_agents_temperature_is_overridden_and_reported_once(build, model):
    (group,) = build.episode_source().rollout(model, [Task.of(do="once")], 4, 0)
    assert len({episode.turns[0].tokens.reply for episode in group.episodes}) == 4
    assert len(said(build, "The agent sets temperature")) == 1


def test_a_cut_that_the_agent_asks_for_is_no_fault(build, model):
    turns = play(build, "asks_for_a_label", model).turns
    assert [(len(turn.tokens.reply), turn.stop_reason, turn.valid) for turn in turns] == [
        (1, StopReason.MAX_TOKENS, True),
        (6, StopReason.REPLY_LIMIT, False),
    ]


def test_a_long_request_gets_the_providers_error_so_the_agent_can_compact(build, model):
    episode = play(build, "compacts", model)
    assert (episode.success, episode.stop_reason) == (True, StopReason.DONE)
    assert questions(episode) == ["Summary"]


def test_parallel_calls_get_the_same_replies_in_whatever_order_they_arrive(build, model):
    tasks = [Task("same", {"do": "in_parallel", "order": order}) for order in ("abc", "cba")]
    first, second = (build.episode_source().rollout_one(model, task, 0) for task in tasks)
    replies = [{x.observation: x.tokens.reply for x in each.turns} for each in (first, second)]
    assert replies[0] == replies[1]
    assert questions(first)[::4] == ["Plan", "Merge"]
    assert sorted(questions(first)[1:4]) == ["a", "b", "c"]


def test_of_several_choices_only_the_one_that_is_continued_is_trained(build, model):
    (group,) = build.episode_source().rollout(model, [Task.of(do="best_of_three")], 1, 0)
    turns = turns_of(group.episodes)
    assert group.episodes[0].success
    assert [turn.train for turn in turns] == [False, True, False, True]
    assert turns[3].messages[1]["content"] == turns[1].reply
    unused = sum(len(turn.tokens.reply) for turn in turns if not turn.train)
    assert token_accounting(RolloutBatch([group], [], 1), [], 0)["tokens_dropped_unused"] == unused


def test_a_repeated_request_is_a_new_turn(build):
    episode = play(build, "repeats")
    assert episode.success
    assert len(episode.turns) == 2


class Slow(ActorWrapper):
    def __call__(self, requests):
        time.sleep(1)
        return self.actor(requests)


def test_a_retry_gets_the_first_attempts_answer(build):
    episode = play(build, "retries", Slow(ECHO))
    assert episode.success
    assert [turn.train for turn in episode.turns] == [True]


def test_a_reply_that_the_agent_never_saw_is_not_trained(build):
    episode = play(build, "gives_up", Slow(ECHO))
    assert [(turn.train, turn.reward) for turn in episode.turns] == [(False, 0), (True, 1)]
    assert said(build, "did not wait for some of its calls")


def test_a_forwarded_model_is_not_trained_and_never_sees_the_episodes_key(build, judge):
    assert questions(play(build, "asks_a_judge")) == ["Seven"]
    assert judge.requests[-1].body["model"] == "judge-1"
    assert "trimtab" not in str(judge.requests[-1].headers)


@pytest.mark.parametrize(
    ("value", "success", "parts"),
    [
        (True, True, {"env": 1}),
        (0.5, False, {"env": 0.5}),
        ({"success": False, "style": 2}, False, {"success": 0, "style": 2}),
    ],
)
def test_a_result_is_read_as_rewards(build, value, success, parts):
    episode = play(build, "returns", value=value)
    assert (episode.success, episode.reward_parts, episode.ending) == (success, parts, repr(value))


@pytest.mark.parametrize("value", ["no", None, {"style": 2}, {"success": "false"}, {"success": 2}])
def test_a_result_that_is_no_reward_never_wins(build, value):
    episode = play(build, "returns", value=value)
    assert (episode.stop_reason, episode.success) == (StopReason.ERROR, False)
    assert repr(value) in episode.error


@pytest.mark.parametrize(
    ("do", "reason", "cause"),
    [
        ("crashes", StopReason.CRASHED, "ValueError"),
        ("exits", StopReason.CRASHED, "SystemExit"),
        ("overflows", StopReason.PROMPT_LIMIT, ""),
        ("never_stops", StopReason.TURN_LIMIT, ""),
    ],
)
def test_an_agent_that_fails_on_a_reply_loses_its_episode(build, model, do, reason, cause):
    (group,) = build.episode_source().rollout(model, [Task.of(do=do)], 1, 0)
    (episode,) = group.episodes
    assert (episode.stop_reason, episode.success, group.returns[0]) == (reason, False, -1)
    assert cause in (episode.error or "")


@pytest.mark.parametrize(
    ("do", "cause"),
    [
        ("dies", "process died (exit code 3)"),
        ("crashes_at_once", "crashed before its first reply: KeyError"),
        ("makes_no_call", "OPENAI_BASE_URL"),
        ("searches_the_web", "does not support tools of the type 'web_search'"),
    ],
)
def test_a_fault_that_is_not_the_policys_costs_that_episode_alone(build, do, cause):
    bad, good = build.episode_source().rollout(ECHO, [Task.of(do=do), Task.of(do="once")], 1, 0)
    assert cause in bad.errors[0].error
    assert good.episodes[0].success


def test_an_agent_that_hangs_or_ignores_its_end_is_stopped(build, monkeypatch):
    tasks = [Task.of(do=do) for do in ("once", "once", "hangs", "ignores_errors", "once")]
    build.episode_source().rollout(ECHO, tasks[:2], 1, 0)  # The imports may take longer.
    pool = build.episode_source().harness.server.pool
    monkeypatch.setattr(pool, "_settings", pool._settings.model_copy(update={"timeout": 3}))
    hung, endless, good = build.episode_source().rollout(ECHO, tasks[2:], 1, 0)
    assert "took over 3 s (workers.timeout)" in hung.errors[0].error
    assert endless.episodes[0].stop_reason is StopReason.TURN_LIMIT
    assert good.episodes[0].success


@pytest.mark.parametrize(
    ("do", "kind"),
    [
        ("leaks_a_process", "processes"),
        ("leaks_a_thread", "threads"),
        ("leaks_an_asyncio_task", "asyncio tasks"),
    ],
)
def test_what_an_agent_leaves_running_never_reaches_another_episode(build, tmp_path, do, kind):
    assert play(build, do, file=str(file := tmp_path / "file")).success
    assert questions(play(build, "once", Slow(ECHO))) == ["Hi"]
    assert said(build, f"The agent left {kind} running")
    assert is_gone(int(file.read_text())) if kind == "processes" else not file.exists()


def test_a_key_is_refused_outside_its_episode(build, tmp_path):
    play(build, "shows_its_key", file=str(tmp_path / "key"))
    url, key = (tmp_path / "key").read_text().split()
    assert url.startswith("http://127.0.0.1:")
    for given in (key, "another"):
        answer = httpx.post(f"{url}chat/completions", json={}, headers={"x-api-key": given})
        assert (answer.status_code, answer.json()["error"]["code"]) == (401, "invalid_api_key")
    assert play(build, "once").success
    assert said(build, "after its episode had ended")
    assert said(build, "its key was not from OPENAI_API_KEY")


def test_a_failure_of_the_sampler_ends_the_rollout(build):
    def fail(_):
        raise TrimtabError("Out of memory.")

    with pytest.raises(TrimtabError, match="Out of memory"):
        play(build, "once", FunctionActor(fail))
    assert play(build, "once").success


PROGRAM = """\
import json, os, sys, urllib.request
task = json.load(sys.stdin)
body = json.dumps({"messages": [{"role": "user", "content": task["id"]}]}).encode()
key = {"x-api-key": os.environ["OPENAI_API_KEY"]}
url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
urllib.request.urlopen(urllib.request.Request(url, body, key))
print("true")
sys.exit(task["complaint"])
"""


def test_a_command_reads_its_task_and_loses_if_it_fails(tmp_path):
    (tmp_path / "agent.py").write_text(PROGRAM)
    tasks = [Task("a; $(b)", {"complaint": None}), Task("c", {"complaint": "No such city."})]
    with agent_builder(tmp_path, {"command": f"{sys.executable} {tmp_path}/agent.py"}) as build:
        won, lost = episodes_of(build.episode_source().rollout(ECHO, tasks, 1, 0))
    assert (won.success, questions(won)) == (True, ["a; $(b)"])
    assert (lost.success, lost.stop_reason) == (False, StopReason.CRASHED)
    assert "exit code 1. No such city." in lost.error


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("import missing_library", "missing_library"),
        ("def other(task): ...", "run"),
        ("from . import tools", "name it as a module"),
        ("import os\nos.environ['OPENAI_BASE_URL'] = ''\nrun = id", "changed OPENAI_BASE_URL"),
        ("def run(): ...", r"should be a function of \(task\)"),
    ],
)
def test_an_agent_that_cannot_be_loaded_is_named(tmp_path, code, cause):
    (tmp_path / "agent.py").write_text(code)
    with (
        agent_builder(tmp_path, {"run": f"{tmp_path}/agent.py:run"}) as build,
        pytest.raises(SettingsError, match=cause),
    ):
        build.episode_source().load_code()


def test_an_agent_may_lie_in_a_package_of_the_workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (package := tmp_path / "toy_shop").mkdir()
    (package / "bot.py").write_text("from .calls import once as run")
    (package / "calls.py").write_text(BEHAVIOURS.read_text())
    with agent_builder(tmp_path, {"run": "toy_shop.bot:run"}) as build:
        assert play(build, "once").success
    assert hash_each_file("toy_shop.bot:run").keys() == {"toy_shop/bot.py", "toy_shop/calls.py"}


def test_a_command_with_shell_syntax_is_refused(tmp_path):
    agent_builder(tmp_path, {"command": "cut -d '|' -f 1"})
    with pytest.raises(ValueError, match="without a shell"):
        agent_builder(tmp_path, {"command": "./agent | tail -1"})
