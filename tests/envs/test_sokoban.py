import gzip
import json
import random
import re
import subprocess
import sys
from itertools import islice
from statistics import median

import pytest

from helpers import shared_data
from trimtab.envs.sokoban.board import Board
from trimtab.envs.sokoban.env import Sokoban, SokobanSettings
from trimtab.envs.sokoban.generator import generate
from trimtab.envs.sokoban.levels import read_levels
from trimtab.episodes import Task
from trimtab.errors import DataError, SettingsError

LEVELS = "; 1\n\n  ####\n###. #\n#@$  #\n######\n'A title'\n\n; 2\n#####\n#+$*#\n#####\n"
BOARDS = ["######\n###O_#\n#PX__#\n######", "#####\n#SX√#\n#####"]


def start(board):
    env = Sokoban(SokobanSettings(name="sokoban"))
    env.reset(Task.of(board=board), 0)
    return env


@pytest.mark.conformance
def test_the_reference_episodes_replay_exactly():
    with gzip.open(shared_data("sokoban/reference_episodes.jsonl.gz"), "rt") as file:
        episodes = [json.loads(line) for line in file]
    assert episodes
    for episode in episodes:
        env, before = start(episode["observation"]), episode["observation"]
        assert len(Board.parse(before).solve()) == episode["shortest"]
        for expected in episode["steps"]:
            step = env.step(expected["action"])
            assert step.observation.text == expected["observation"]
            assert step.reward == pytest.approx(expected["reward"], abs=1e-9)
            assert step.done == expected["done"]
            assert (step.observation.text != before) == expected["moved"]
            before = step.observation.text


@pytest.mark.conformance
@pytest.mark.parametrize("name", ["microban.xsb", "boxoban"])
def test_every_level_of_the_public_collections_is_read(name):
    path = shared_data(f"sokoban/{name}")
    files = [file for file in path.rglob("*.txt") if file.stem.isdigit()] or [path]
    numbered = sum(len(re.findall(r"(?m)^; *\d+\s*$", file.read_text())) for file in files)
    boards = read_levels(path)
    assert len(boards) == numbered
    assert all(Board.parse(board.render()) == board for board in boards)


def test_a_box_that_starts_on_a_target_earns_nothing_and_costs_when_moved_off():
    env = start("#######\n#P_√__#\n#_XO__#\n#######")
    assert env.step("right").reward == pytest.approx(-0.1)
    assert env.step("right").reward == pytest.approx(-1.1)


def test_a_box_cannot_push_another():
    board = "########\n#PXX_OO#\n########"
    assert start(board).step("right").observation.text == board


def test_generated_rooms_are_as_hard_as_ragens():
    tasks = islice(Sokoban(SokobanSettings(name="sokoban")).tasks(), 300)
    lengths = [len(Board.parse(task.data["board"]).solve()) for task in tasks]
    assert (min(lengths), median(lengths)) == (1, 4)
    assert max(lengths) >= 10


def test_generated_rooms_do_not_depend_on_the_process():
    code = (
        "import random; from trimtab.envs.sokoban.generator import generate;"
        "print(generate(random.Random(1), 8, 2, 10).render())"
    )
    printed = subprocess.check_output([sys.executable, "-X", "utf8", "-c", code], text=True)
    assert printed.strip() == generate(random.Random(1), 8, 2, 10).render()


def test_an_impossible_room_is_refused():
    with pytest.raises(SettingsError, match=r"env\.boxes"):
        generate(random.Random(0), size=5, boxes=9, depth=30)


@pytest.mark.parametrize(
    "saved",
    [
        LEVELS.encode(),
        LEVELS.replace("\n", "\r\n").encode("utf-8-sig"),
        LEVELS.replace("\n", "  \n").encode("utf-16"),
        LEVELS.replace("  ", "--").encode(),
        LEVELS.replace(" ", "\xa0").encode(),
        f"# My levels\nAuthor: A. N.\n{LEVELS}".rstrip().encode(),
    ],
)
def test_level_files_read_the_same_however_they_were_saved(tmp_path, saved):
    (tmp_path / "levels.xsb").write_bytes(saved)
    assert [board.render() for board in read_levels(tmp_path / "levels.xsb")] == BOARDS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("; 1\n#####\n# $.#\n#####", "line 2: a level needs one player"),
        ("#####\n#@$ #\n#####", "1 boxes and 0 targets"),
        ("######\n#@$.x#\n######", "'x' is not an XSB symbol"),
        ("######\n#@$.\t#\n######", "is not an XSB symbol"),
        ("just prose", "holds no Sokoban level"),
    ],
)
def test_a_bad_level_is_refused_with_its_line(tmp_path, text, message):
    (tmp_path / "levels.xsb").write_text(text)
    with pytest.raises(DataError, match=message):
        read_levels(tmp_path / "levels.xsb")
