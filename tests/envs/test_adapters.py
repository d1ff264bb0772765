import os
import socket
import subprocess

import gymnasium
import pytest

from helpers import ROOT, always, make_env, rollouts_for, scripted, tagged
from servers import free_port
from trimtab.episodes import Task, episodes_of
from trimtab.errors import SettingsError
from trimtab.rollout.settings import WorkerSettings
from trimtab.utils.settings import Endpoint
from workspaces import wait_for

MOVES = ["left", "down", "right", "up"]
LAKE = {"name": "gymnasium", "id": "FrozenLake-v1", "actions": MOVES, "instructions": "Reach G."}


def test_the_adapter_matches_gymnasium_called_directly():
    for seed in range(10):
        ours, theirs = make_env(**LAKE), gymnasium.make("FrozenLake-v1")
        assert ours.reset(Task.of(seed=seed), 0).text == str(theirs.reset(seed=seed)[0])
        done = False
        while not done:
            step, (state, reward, done, cut, _) = ours.step("down"), theirs.step(1)
            assert (step.observation.text, step.reward, step.done) == (
                str(state),
                reward,
                done or cut,
            )


def test_a_gymnasium_rendering_keeps_its_highlight_and_a_win_is_a_success():
    env = LAKE | {"view": "render", "kwargs": {"is_slippery": False, "desc": ["SF", "HG"]}}
    replies = map(tagged, ["jump", "Right", "down"])
    episode = rollouts_for(env).rollout_one(scripted(*replies), Task.of(seed=0), 0)
    assert [turn.observation.split("\n")[-2] for turn in episode.turns] == ["[S]F", "[S]F", "S[F]"]
    assert episode.success


def test_a_gymnasium_state_is_the_whole_observation_and_not_its_text():
    lake = LAKE | {"view": "render", "kwargs": {"is_slippery": False}}
    replies = map(tagged, ["left", "jump", "right", "up"])
    turns = rollouts_for(lake).rollout_one(scripted(*replies), Task.of(seed=0), 0).turns
    assert turns[0].observation != turns[1].observation  # The rendering names the last action.
    assert [turn.state_key for turn in turns] == ["0", "0", "0", "1"]
    pole = make_env(**LAKE | {"id": "CartPole-v1", "actions": ["left", "right"]})
    pole.reset(Task.of(seed=0), 0)
    keys = [(pole.step(action), pole.identify_state())[1] for action in ("left", "jump", "left")]
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": ["go"]}, "4 names"),
        ({"id": "Pendulum-v1"}, "Only Discrete"),
        ({"id": "No-v0"}, "No"),
    ],
)
def test_unsupported_gymnasium_environments_are_refused(change, message):
    with pytest.raises(SettingsError, match=message):
        rollouts_for(LAKE | change).rollout_one(always(""), Task.of(seed=0), 0)


@pytest.fixture(scope="module")
def openenv():
    python, port = ROOT / ".venv/openenv/bin/python", free_port()
    if not python.exists():
        pytest.skip("OpenEnv is not installed: make extras")
    quiet = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
    command = [python, ROOT / "tests/envs/openenv_server.py", str(port)]

    def is_up():
        assert server.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, env=os.environ | quiet) as server:
        try:
            wait_for(is_up)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


def counter(url, episodes=3, **settings):
    env = {"name": "openenv", "instructions": "Count.", **settings}
    workers, endpoints = (
        WorkerSettings(episodes=episodes, patience=None),
        {"openenv": Endpoint(url=url)},
    )
    return rollouts_for(env, workers=workers, endpoints=endpoints, max_error_share=1)


@pytest.mark.slow
def test_each_openenv_episode_has_its_own_session(openenv):
    rollouts = counter(openenv, action_field="amount", observation_field="total")
    tasks = [Task.of(seed=seed, target=6) for seed in (0, 1, 2, 4)]
    episodes = episodes_of(rollouts.rollout(always(tagged("2")), tasks, 2, 0))
    assert [episode.success for episode in episodes[::2]] == [True, False, True, True]
    assert [turn.observation for turn in episodes[0].turns] == ["0", "2", "4"]


@pytest.mark.slow
def test_a_bad_openenv_action_uses_a_turn_and_a_server_error_fails_the_episode(openenv):
    replies = map(tagged, ["two", '{"amount": "two"}', '{"amount": 13}'])
    episode = counter(openenv).rollout_one(scripted(*replies), Task.of(seed=1), 0)
    seen = [turn.observation for turn in episode.turns]
    assert seen[:2] == ['{"total": 1}', "The action should be a JSON object."]
    assert "valid integer" in seen[2]
    assert "unlucky" in episode.error
    assert len({turn.state_key for turn in episode.turns}) == 1


@pytest.mark.slow
def test_a_full_or_absent_openenv_server_says_what_to_change(openenv):
    rollouts = counter(openenv, episodes=4)
    with pytest.raises(SettingsError, match=r"3 sessions at most. Lower workers.episodes"):
        rollouts.rollout(always(""), [Task.of(seed=0)], 4, 0)
    with pytest.raises(SettingsError, match="No OpenEnv server answers"):
        counter(f"http://127.0.0.1:{free_port()}").rollout_one(always(""), Task.of(seed=0), 0)
