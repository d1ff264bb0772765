"""Tests ALFWorld on the real engine, which `make extras` installs."""

import shutil
import sys
from collections import Counter

import pytest

from helpers import (
    alfworld_folder,
    always,
    make_env,
    read_packed,
    rollouts_for,
    shared_data,
    tagged,
)
from trimtab.chat.settings import PromptSettings
from trimtab.episodes import Task, episodes_of, turns_of
from trimtab.errors import DataError
from trimtab.evaluation.results import Results
from trimtab.rollout.source import FunctionActor, Reply

pytestmark = [pytest.mark.conformance, pytest.mark.slow]


def alfworld_settings(archive="games"):
    return {"name": "alfworld", "data": str(alfworld_folder(archive))}


expert = FunctionActor(
    lambda requests: [Reply(tagged(each.expert_action)) for each in requests], follows_expert=True
)


def test_every_walkthrough_replays_to_a_win_with_the_same_observations():
    env, arguments = make_env(**alfworld_settings()), sys.argv
    for walk in read_packed(shared_data("alfworld/walkthroughs.jsonl.gz")):
        seen = env.reset(Task.of(game=walk["game"]), 0)
        assert f"{seen.text}\n\n{seen.goal}" == walk["observation"]
        assert sorted([*seen.actions, "help"]) == walk["admissible"]
        for step in walk["steps"]:
            result = env.step(step["action"])
            assert result.observation.text == step["observation"]
            assert sorted([*result.observation.actions, "help"]) == step["admissible"]
            assert (result.success, result.reward) == (step["won"], 10 * step["won"])
        assert result.done
    assert sys.argv is arguments


def test_the_state_changes_with_the_world_and_not_with_the_text():
    env = make_env(**alfworld_settings())
    walk = read_packed(shared_data("alfworld/walkthroughs.jsonl.gz"))[0]
    env.reset(Task.of(game=walk["game"]), 0)
    keys = [env.identify_state()]
    for step in walk["steps"][:-1]:
        seen = env.step(step["action"]).observation
        keys.append(env.identify_state())
        examine = [each for each in seen.actions if each.startswith("examine")][:1]
        for idle in ("dance", "look", "inventory", *examine):
            env.step(idle)
            assert env.identify_state() == keys[-1]
    assert len(set(keys)) == len(keys) > 2
    here = next(s["action"] for s in walk["steps"][-2::-1] if s["action"].startswith("go to"))
    env.step([each for each in seen.actions if each.startswith("go to")][-1])
    assert env.identify_state() not in keys
    env.step(here)
    assert env.identify_state() == keys[-1]


def test_the_official_folders_are_the_splits_and_unsupported_games_are_left_out(tmp_path):
    tasks, root = make_env(**alfworld_settings()).tasks(), alfworld_folder("games") / "json_2.1.1"
    folders = {"train": "train", "validation": "valid_seen", "test": "valid_unseen"}
    assert Counter(task.split for task in tasks) == {
        split: len(list((root / folder).glob("*/*"))) for split, folder in folders.items()
    }
    trial = (root / tasks[0].data["game"]).parent
    for name in (
        "fit-Apple",
        "pick_and_place_with_movable_recep-Pen",
        "cut-AppleSliced",
        "unsolved",
    ):
        game = shutil.copytree(trial, tmp_path / "train" / name / "trial") / "game.tw-pddl"
    game.write_text(game.read_text().replace('"solvable": true', '"solvable": false'))
    (task,) = make_env(name="alfworld", data=str(tmp_path)).tasks()
    assert task.data["type"] == "fit"
    with pytest.raises(DataError, match="trimtab data fetch alfworld"):
        make_env(name="alfworld", data=str(tmp_path / "train")).tasks()


@pytest.mark.parametrize(("archive", "verb"), [("games", "move "), ("games_old_grammar", "put ")])
def test_the_expert_wins_in_both_grammars_on_workers(archive, verb):
    tasks = make_env(**alfworld_settings(archive)).tasks()[:6]
    groups = rollouts_for(alfworld_settings(archive), max_turns=50).rollout(expert, tasks, 1, 0)
    won = [episode for episode in episodes_of(groups) if episode.success]
    assert len(won) >= 3
    assert all(turn.valid for turn in turns_of(won))
    assert any(turn.actions[0].startswith(verb) for turn in turns_of(won))
    by_type = Results(groups).summary()["by_type"]
    assert {kind: own["tasks"] for kind, own in by_type.items()} == Counter(
        t.data["type"] for t in tasks
    )


def test_a_game_is_translated_once_and_its_goal_stays_in_the_prompt(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path))
    rollouts, tasks = (
        rollouts_for(alfworld_settings(), PromptSettings(history=0)),
        make_env(**alfworld_settings()).tasks()[:1],
    )
    first = rollouts.rollout(always(tagged("Dance")), tasks, 3, 0)
    (translation,) = [file for file in tmp_path.glob("alfworld/*/*") if not file.suffix]
    written = translation.stat().st_mtime_ns
    assert rollouts.rollout(always(tagged("Dance")), tasks, 3, 0) == first
    assert translation.stat().st_mtime_ns == written
    last = first[0].episodes[0].turns[-1]
    assert (last.observation, last.valid) == ("Nothing happens.", False)
    assert last.messages[-1]["content"].startswith("Your task is to: ")
