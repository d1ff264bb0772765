import pytest

from helpers import LIMITS, PROMPT, always, lake_task
from servers import completion, serving
from trimtab.errors import EpisodeError, SettingsError, TrimtabError
from trimtab.rollout.rewards import read_score
from trimtab.settings import check_settings
from trimtab.stages.context import Context
from trimtab.training.metrics import rollout_metrics
from trimtab.utils.http import ChatCompletion
from trimtab.workspace import Workspace

RIGHT = always("<think>a secret plan</think><action>right</action>")
JUDGE = {"model": "wise", "prompt": "Was it brave?", "task_fields": ["start"]}
FUNCTIONS = """
def plans(task, turn): return turn.reply.count("plan")
def length(task, episode): return len(episode.turns)
def fragile(task, episode): return None if len(episode.turns) > 1 else 1
"""


@pytest.fixture
def rollouts_with(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(FUNCTIONS)
    monkeypatch.chdir(tmp_path)

    def make(rewards, server=None, **endpoint):
        params = {"model": {"name": "scratch"}, "env": {"name": "frozenlake"}, "rewards": rewards}
        if server:
            params["endpoints"] = {"judge": {"url": server.url, "retries": 0, **endpoint}}
        params["prompt"] = PROMPT.model_dump()
        context = Context("rl", Workspace(tmp_path), check_settings(params, "params.yaml"))
        limits = LIMITS.model_copy(update={"max_error_share": 0.5})
        return context.build.episode_source(limits=limits)

    return make


def test_rewards_are_weighted_in_the_return_and_logged_apart_without_their_weight(rollouts_with):
    rewards = {
        "env": {"weight": 10},
        "plans": {"function": "mine.py:plans", "per": "turn", "weight": -0.5},
        "length": {"function": "mine.py:length", "weight": 0},
    }
    groups = rollouts_with(rewards).rollout(RIGHT, [lake_task("P_G")], 2, 0)
    assert [turn.rewards for turn in groups[0].episodes[0].turns] == [
        {"env": 0, "plans": -0.5},
        {"env": 10, "plans": -0.5, "length": 0},
    ]
    metrics = rollout_metrics(groups)
    assert [metrics[f"reward{name}"] for name in ("", "/env", "/plans", "/length")] == [9, 1, 2, 2]


def test_a_function_that_gives_no_number_excludes_its_episode(rollouts_with):
    rollouts = rollouts_with({"fragile": {"function": "mine.py:fragile"}})
    sound, broken = rollouts.rollout(RIGHT, [lake_task("PG"), lake_task("P_G")], 1, 0)
    assert (sound.returns, broken.returns) == ([2], [])
    assert "'fragile' is None" in broken.errors[0].error


@pytest.mark.parametrize(("per", "calls", "total"), [("episode", 1, 0.8), ("turn", 2, 1.6)])
def test_only_a_judge_of_turns_sees_the_reasoning(rollouts_with, per, calls, total):
    with serving(lambda _: completion("Bold.\nScore: 8")) as server:
        rollouts = rollouts_with({"brave": {"judge": JUDGE, "per": per}}, server)
        assert rollouts.rollout_one(RIGHT, lake_task("P_G"), 0).reward_parts["brave"] == total
        rollouts.rollout_one(RIGHT, lake_task("P_G"), 0)
    assert len(server.requests) == calls
    system, transcript = (each["content"] for each in server.requests[-1].body["messages"])
    assert system.startswith("Was it brave?")
    assert transcript.startswith("start: [0, 0]")
    assert transcript.count("secret") == (per == "turn")


def test_a_judge_is_asked_at_zero_unless_set_and_each_temperature_has_its_answers(rollouts_with):
    with serving(lambda _: completion("Score: 8")) as server:
        for given in ({}, *({"temperature": each} for each in (0.0, 0.7, None, 0.7))):
            rollouts = rollouts_with({"brave": {"judge": JUDGE | given}}, server)
            rollouts.rollout_one(RIGHT, lake_task("PG"), 0)
    sent = [repr(request.body.get("temperature", "absent")) for request in server.requests]
    assert sent == ["0", "0.7", "'absent'"]  # 0.0 would miss the first release's cached answers.


@pytest.mark.parametrize(
    "fault",
    [(500, {}), {"choices": []}, completion("No idea."), completion("Score: 1", "length")],
)
def test_a_judge_that_fails_excludes_the_episode_and_is_asked_again_next_time(rollouts_with, fault):
    faults = [fault]

    def answer(request):
        is_long = "P_G" in request.body["messages"][1]["content"]
        return faults.pop() if is_long and faults else completion("Score: 5")

    with serving(answer) as server:
        rollouts = rollouts_with({"brave": {"judge": JUDGE}}, server)
        tasks = [lake_task("PG"), lake_task("P_G")]
        sound, broken = rollouts.rollout(RIGHT, tasks, 1, 0)
        assert (sound.returns, broken.returns) == ([1.5], [])
        assert "brave" not in broken.errors[0].reward_parts
        assert [group.returns for group in rollouts.rollout(RIGHT, tasks, 1, 0)] == [[1.5], [1.5]]


def test_the_cap_on_calls_stops_the_run(rollouts_with):
    with serving(lambda _: completion("7")) as server:
        rollouts = rollouts_with({"brave": {"judge": JUDGE}}, server, max_calls=2)
        with pytest.raises(TrimtabError, match="max_calls"):
            rollouts.rollout(RIGHT, [lake_task(each) for each in ("PG", "P_G", "P__G")], 1, 0)
        assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("text", "score"),
    [
        *(("Score: 7", 0.7), ("It said Score: 10.\n**Score:** 2.5/10", 0.25), ("0", 0)),
        *(('{"score": 10}', 1), ("<think>Score: 1</think>\nscore: 3.", 0.3)),
        *(("Score: 11", None), ("Score: -1", None), ("Score: 4/5", None), ("3 turns", None)),
    ],
)
def test_a_score_is_read_only_where_it_is_plain(text, score):
    if score is None:
        with pytest.raises(EpisodeError):
            read_score(ChatCompletion(text, "", [], False))
    else:
        assert read_score(ChatCompletion(text, "", [], False)) == score


@pytest.mark.parametrize(
    ("rewards", "message"),
    [
        ({"evn": {"weight": 2}}, "Did you mean 'env'"),
        ({"env": {"function": "mine.py:plans"}}, "has a reward of that name"),
        ({"a": {"judge": JUDGE}}, "endpoints.judge.url"),
        ({"a": {"function": "mine.py:plan"}}, "Did you mean 'plans'"),
    ],
)
def test_rewards_that_make_no_sense_are_refused(rollouts_with, rewards, message):
    with pytest.raises(SettingsError, match=message):
        rollouts_with(rewards).rollout_one(RIGHT, lake_task("PG"), 0)
