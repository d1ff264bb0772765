"""Tests how demonstrations are stored, and the suite that validates them before SFT."""

import math
from dataclasses import replace

import pandas as pd
import pyarrow.parquet as pq
import pytest

from helpers import LIMITS, lake_tasks, make_policy, make_rollouts
from trimtab.chat.formats import TagFormat
from trimtab.datasets.demonstrations import collect_demonstrations
from trimtab.datasets.settings import DemoThresholds
from trimtab.datasets.storage import read_episodes, write_episodes
from trimtab.datasets.validation import DemoSuite
from trimtab.datasets.verdicts import require_passed, write_verdict
from trimtab.errors import DataError
from trimtab.rollout.actors import ExpertActor
from trimtab.rollout.settings import CollectSettings

COLLECT = CollectSettings(source="expert", attempts=1, min_score=0.5)
SUITE = DemoSuite(DemoThresholds(), COLLECT, LIMITS, TagFormat(), held_out={"held out"})


@pytest.fixture(scope="module")
def episodes():
    expert = ExpertActor(make_policy().chat_tokenizer, TagFormat(), LIMITS)
    return collect_demonstrations(make_rollouts(), expert, lake_tasks(16), COLLECT, 0).kept


@pytest.fixture
def path(episodes, tmp_path):
    write_episodes(tmp_path / "episodes.parquet", episodes)
    return tmp_path / "episodes.parquet"


def validate(path):
    folder = path.parent / "demos"
    write_verdict(folder, path, SUITE.check(path, folder))
    return folder


def with_cell(column, value):
    def change(frame):
        cells = frame[column].tolist()
        cells[0] = value
        return frame.assign(**{column: cells})

    return change


def test_episodes_round_trip_with_or_without_token_ids(episodes, tmp_path):
    turn = replace(
        episodes[0].turns[0],
        rewards={"a": 0.1, "b": -2.0},
        policy_version=3,
        train=False,
        invalid_reason="Odd.",
    )
    odd = replace(episodes[0], turns=(turn, replace(turn, tokens=None, actions=("√", "up"))))
    write_episodes(tmp_path / "file", [odd, *episodes])
    assert read_episodes(tmp_path / "file") == [odd, *episodes]


def test_a_file_of_the_first_release_opens_and_passes(episodes, path):
    pq.write_table(pq.read_table(path).drop_columns("invalid_reason"), path)
    assert read_episodes(path) == episodes
    require_passed(validate(path), path)


def test_good_demonstrations_pass_with_the_same_verdict_every_time(path):
    verdict = (validate(path) / "verdict.json").read_bytes()
    folder = validate(path)
    assert (folder / "verdict.json").read_bytes() == verdict
    assert (folder / "docs/index.html").is_file()
    require_passed(folder, path)

    write_episodes(path, [])
    with pytest.raises(DataError, match="has not passed validation as it is now"):
        require_passed(folder, path)


def test_demonstrations_round_trip_through_pandas(path, episodes):
    pd.read_parquet(path).iloc[::-1].to_parquet(path)
    validate(path)
    assert read_episodes(path) == episodes


@pytest.mark.parametrize(
    ("check", "damage"),
    [
        ("schema", lambda frame: frame.drop(columns="reply")),
        ("episodes", lambda frame: frame.iloc[:0]),
        ("readable", with_cell("reply", None)),
        ("readable", with_cell("messages", "[1]")),
        ("readable", with_cell("reply_ids", [])),
        ("readable", with_cell("stop_reason", "bored")),
        ("turns_unique", lambda frame: pd.concat([frame, frame.iloc[:1]])),
        ("trainable", lambda frame: frame.assign(train=False)),
        ("reply_length", with_cell("reply_ids", list(range(9)))),
        ("prompt_length", with_cell("prompt_ids", list(range(2000)))),
        ("tags", with_cell("reply", "<action>up")),
        ("rewards", with_cell("rewards", [{"name": "env", "value": math.nan}])),
        ("rewards", with_cell("score", math.inf)),
        ("duplicates", lambda frame: pd.concat([frame, frame.assign(episode=frame.episode + 99)])),
        ("no_held_out_task", with_cell("task_id", "held out")),
        ("success", with_cell("success", False)),
        ("score", with_cell("score", 0.1)),
    ],
)
def test_bad_demonstrations_fail_their_expectation(path, check, damage):
    damage(pd.read_parquet(path)).to_parquet(path)
    with pytest.raises(DataError, match=rf"(?s)- {check} \(expect_.*Data Docs: .*index\.html"):
        validate(path)
    with pytest.raises(DataError, match="has not passed"):
        require_passed(path.parent / "demos", path)


def test_a_failure_shows_example_rows(path):
    with_cell("reply", "just go up")(pd.read_parquet(path)).to_parquet(path)
    with pytest.raises(DataError, match=r"row 0: episode=0, turn=0, .*reply='just go up'"):
        validate(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:99]), "as Parquet"),
        (lambda path: pd.read_parquet(path).assign(score="high").to_parquet(path), "'score'"),
        (lambda path: pd.read_parquet(path).assign(format_version=2).to_parquet(path), "version 2"),
    ],
)
def test_a_file_that_cannot_be_read_says_why(path, damage, message):
    damage(path)
    with pytest.raises(DataError, match=message):
        validate(path)
