"""The SQL environment, on a small database of its own and on GeoQuery."""

import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from helpers import make_env, shared_data
from servers import serving
from trimtab import Callback, TrimtabError
from trimtab.datasets.downloads import fetch
from trimtab.datasets.settings import TaskSettings
from trimtab.datasets.tasks import load_tasks, split_tasks
from trimtab.envs.sql import DATABASE, QUESTIONS

BIG = "SELECT city.name FROM city WHERE city.size > 1;"
ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT {} FROM n"


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "odd #name?").mkdir()
    with closing(sqlite3.connect(folder / DATABASE)) as database:
        database.executescript(
            "CREATE TABLE city(name, size); INSERT INTO city VALUES ('a', 1), ('b', 2), ('c', 3);"
        )
    for split, name in QUESTIONS.items():
        (folder / name).write_text(f"big cities for {split} ||| {BIG}\n")
    return folder


def start(folder, **settings):
    env = make_env(name="sql", data=str(folder), **settings)
    env.reset(env.tasks()[0], 0)
    return env


@pytest.mark.parametrize(
    ("queries", "wins"),
    [
        (["select name from city where size >= 2 order by size desc"], True),
        (["SELECT nam FROM city", "SELECT name FROM city", BIG], True),
        (["SELECT name FROM city"], False),
        (["SELECT name FROM city WHERE size = 3"], False),
        (["SELECT name, size FROM city WHERE size > 1"], False),
        ([BIG, "SELECT nam FROM city"], False),
        ([""], False),
        ([], False),
    ],
)
def test_the_rows_of_the_last_query_are_the_answer(folder, queries, wins):
    env = start(folder)
    assert not any(env.step(query).done for query in queries)
    last = env.step("submit")
    assert (last.done, last.success, last.reward) == (True, wins, float(wins))


def test_the_state_is_the_set_of_rows_that_would_be_submitted(folder):
    def state(*queries):
        env = start(folder)
        for query in queries:
            env.step(query)
        return env.identify_state()

    assert state(BIG) == state("SELECT 1", "SELECT name FROM city WHERE size > 1 ORDER BY -size")
    assert state() == state("nonsense") == state(BIG, "nonsense")
    # The last two show the same text, since only three rows are shown.
    others = ["SELECT 1 WHERE 0", "VALUES (1), (2), (3), (4)", "VALUES (1), (2), (3), (5)"]
    assert len({state(), state(BIG), *map(state, others)}) == 5


def test_own_tasks_that_any_empty_result_would_win_are_left_out_and_fractions_are_rounded(folder):
    references = ["SELECT 0.1 + 0.2", "SELECT 1 WHERE 0", "SELECT max(1, NULL)", "SELECT nam", ""]
    (folder / "own.csv").write_text(
        "Question;SQL\n" + "".join(f"?;{each}\n" for each in references)
    )
    env = make_env(name="sql", data=str(folder), tasks=str(folder / "own.csv"))
    (task,) = load_tasks(env)
    for query, wins in (("SELECT 0.3", True), ("SELECT 0.3000001", False)):
        env.reset(task, 0)
        env.step(query)
        assert env.step("submit").success == wins


@pytest.mark.parametrize(
    ("query", "shown"),
    [
        (BIG, "Rows: b; c"),
        ("SELECT a.name, b.size FROM city a, city b", "Rows: a, 1; a, 2; a, 3 and 6 more"),
        ("SELECT name FROM city WHERE size > 9", "No rows."),
        ("SELECT nam FROM city", "Error: no such column: nam"),
        (ENDLESS.format("i"), "Error: over 1000 rows"),
        (ENDLESS.format("max(i)"), "Error: over 0.2 s"),
        ("SELECT zeroblob(1e9)", "Error: string or blob too big"),
    ],
)
def test_the_agent_sees_rows_or_the_error(folder, query, shown):
    assert start(folder, seconds=0.2).step(query).observation.text == shown


@pytest.mark.parametrize(
    "query",
    [
        "DROP TABLE city",
        "UPDATE city SET size = 0",
        "SELECT 1; DELETE FROM city",
        "CREATE TEMP TABLE city(name)",
        "PRAGMA journal_mode = WAL",
        "ATTACH 'other.db' AS other",
        "VACUUM INTO 'other.db'",
        "SELECT '\0'",
    ],
)
def test_a_query_writes_nothing(folder, query, monkeypatch):
    monkeypatch.chdir(folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert start(folder).step(query).observation.text.startswith("Error: ")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (DATABASE, None, "trimtab data fetch geoquery"),
        (DATABASE, "not a database" * 20, "as a SQLite database"),
        (QUESTIONS["test"], f"fine ||| {BIG}\n\nno query\n", "test.txt, line 3"),
    ],
)
def test_a_missing_or_damaged_file_is_named(folder, name, content, message):
    (folder / name).unlink() if content is None else (folder / name).write_text(content)
    with pytest.raises(TrimtabError, match=message):
        start(folder)


def test_fetch_downloads_only_the_files_that_are_missing(folder, tmp_path):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    (folder / QUESTIONS["test"]).unlink()
    with serving(lambda request: before[folder / request.path[1:]]) as server:
        fetch("geoquery", folder, tmp_path / "scratch", server.url)
    assert len(server.requests) == 1
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_geoquery_keeps_its_official_splits_and_says_what_it_leaves_out():
    messages, callback = [], Callback()
    callback.on_message = messages.append
    env = make_env(name="sql", data=str(shared_data("geoquery")))
    lists = split_tasks(env, TaskSettings(train=550, validation=50, test=280), callback)
    sizes = {split: len(tasks) for split, tasks in lists.items()}
    assert sizes == {"train": 522, "validation": 50, "test": 272}
    assert all(task.split == split for split, tasks in lists.items() for task in tasks)
    assert sorted(int(message.split()[2]) for message in messages) == [2, 3, 8, 23]

    wins = Counter()
    for task in lists["train"]:
        env.reset(task, 0)
        env.step(env.expert_action())
        wins[env.step(env.expert_action()).success] += 1
    assert wins == {True: 522}
