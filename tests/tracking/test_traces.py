"""MLflow's own API reads the traces back."""

import socket

import pytest
from mlflow.tracing.client import TracingClient

import services
from helpers import DESK, DESK_TASK, always, lake_task, rollouts_for, scripted, tagged
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tool_calls import write_calls
from trimtab.episodes import Group, ToolCall
from trimtab.tracking.runs import create_finished_run
from trimtab.tracking.store import open_store
from trimtab.tracking.stored_episodes import to_stored
from trimtab.tracking.traces import log_traces


@pytest.fixture(scope="module")
def groups():
    calls = [ToolCall("look_up", {"order": "B2"}), ToolCall("look_up", {"order": "A1"})]
    settle = ToolCall("settle", {"order": "A1", "refund": True})
    actor = scripted("Grüße.", write_calls("", calls), write_calls("", [settle]))
    rollouts = rollouts_for(DESK, PromptSettings(format="tools"))
    return [Group(DESK_TASK, (rollouts.rollout_one(actor, DESK_TASK, 0),))]


@pytest.fixture
def log(connect, monkeypatch):
    """Logs episodes to one run, and returns the message and all the run's traces."""
    store = connect()
    run_id = create_finished_run(store, "agent", "rl", {})
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: pytest.fail("It went online."))

    def log(episodes, limit=9, has_steps=True, **search):
        said = log_traces(store, run_id, list(episodes), limit, () if has_steps else {""})
        experiment = [store.experiment_id("agent")]
        return said, store.client.search_traces(locations=experiment, run_id=run_id, **search)

    return log


def test_an_episode_has_a_span_for_each_call_and_its_rewards_as_assessments(log, groups):
    _, (trace,) = log(to_stored(groups, True, "rl"), filter_string="tag.model = 'rl'")
    root, *spans = trace.data.spans
    assert [span.name for span in spans] == [
        *("model", "step", "model", "look_up", "look_up", "model", "settle")
    ]
    assert {span.parent_id for span in spans} == {root.span_id}
    failed, worked = trace.search_spans(span_type="TOOL", name="look_up")
    assert (failed.inputs, failed.status.status_code) == ({"order": "B2"}, "ERROR")
    assert [each.attributes["exception.message"] for each in failed.events] == [failed.outputs]
    assert ("kettle" in worked.outputs, worked.status.status_code) == (True, "OK")
    assert spans[0].outputs["choices"][0]["message"]["content"] == "Grüße."
    assert spans[-2].inputs["messages"] == list(groups[0].episodes[0].turns[-1].messages)
    assessed = {each.name: each.value for each in trace.info.assessments}
    assert assessed.items() >= {"success": True, "reward": 2, "reward/checked": 1}.items()
    assert trace.info.tags["task_id"] == DESK_TASK.id


def test_traces_are_bounded_and_never_logged_twice(log, groups):
    episodes = [each for model in ("base", "rl", "rl") for each in to_stored(groups, True, model)]
    log(episodes, 2)
    said, traces = log(episodes, 2)
    assert said == "Logged 2 of 3 episodes as MLflow traces (tracking.max_traces)."
    found = [(each.info.tags["model"], len(each.data.spans)) for each in traces]
    assert found == [("rl", 8)] * 2
    assert len(traces[0].info.assessments) == 5


def test_an_agents_plain_reply_is_no_step(log, groups):
    _, (trace,) = log(to_stored(groups, True, "rl"), has_steps=False)
    assert {span.name for span in trace.data.spans} == {"rl", "model", "look_up", "settle"}


def test_a_store_that_takes_no_spans_is_reported(log, groups, monkeypatch):
    def refuse(*_):
        raise NotImplementedError("Version 3.1 is too old.")

    monkeypatch.setattr(TracingClient, "log_spans", refuse)
    said, _ = log(to_stored(groups, True, "rl"), include_spans=False)
    assert said.startswith("MLflow did not take the traces: Version 3.1 is too old.")


@pytest.mark.slow
def test_a_server_gets_the_same_traces_once(connect, groups, tmp_path, monkeypatch):
    episodes = list(to_stored(groups, True, "rl"))
    with services.mlflow(tmp_path, connect().client.tracking_uri, tmp_path / "files") as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        with open_store(tmp_path) as store:
            run_id = create_finished_run(store, "agent", "rl", {})
            for _ in range(2):
                assert log_traces(store, run_id, episodes, 9).startswith("Logged 1 ")
            (trace,) = store.client.search_traces(locations=[store.experiment_id("agent")])
    assert (len(trace.data.spans), len(trace.info.assessments)) == (8, 5)
    assert trace.search_spans(name="look_up")[0].inputs == {"order": "B2"}
    assert trace.search_spans(name="model")[0].inputs["messages"] == episodes[0].turns[0].messages


def test_without_text_a_trace_has_only_names_and_numbers(log, groups):
    _, (trace,) = log(to_stored(groups, False, "rl"))
    assert len(trace.search_spans(name="look_up")) == 2
    assert not any(each in str(trace.to_dict()) for each in ("kettle", "Refund", '"B2', "Grüße"))


def test_a_picture_is_inline_in_the_first_call_that_shows_it(log):
    task = lake_task("P_G ___")
    rollouts = rollouts_for({"name": "frozenlake", "view": "image"}, PromptSettings(history="all"))
    episode = rollouts.rollout_one(always(tagged("right")), task, 0)
    _, (trace,) = log(to_stored([Group(task, (episode,))], True, "rl"))
    first, second = (turn.images[0] for turn in episode.turns)
    messages = trace.search_spans(name="model")[1].inputs["messages"]
    assert [each["content"] for each in messages if each["role"] == "user"] == [
        [{"type": "text", "text": str(first)}],
        [{"type": "image_url", "image_url": {"url": second.to_data_url()}}],
    ]
