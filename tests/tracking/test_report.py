"""What the page says. `test_report_in_browser.py` opens it."""

import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import pytest

from helpers import make_episode
from reports import RECORDS, page_of
from trimtab.episodes import Group, Task
from trimtab.tracking.causes import Cause
from trimtab.tracking.charts import curve
from trimtab.tracking.failures import group_failures, most_telling
from trimtab.tracking.report import verdict
from trimtab.tracking.stored_episodes import to_stored


def test_the_warm_starts_validation_is_plotted_before_the_first_iteration():
    assert curve(RECORDS[:2], "validation_success") == [(0, 0.1), (2, 0.5)]
    only = [RECORDS[0] | {"last_validation_success": 0.3}]
    assert curve(only, "validation_success") == [(0, 0.1), (1, 0.3)]


def test_model_text_stays_text():
    hostile = "</script></code><img src=x>"
    episode = replace(make_episode([0]), error=hostile)
    groups = [Group(Task(hostile, {"type": hostile}), (episode,))]
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, _: tags.append(tag)
    parser.handle_data = texts.append
    parser.feed(page_of(groups, groups, title=hostile))
    assert not {"img", "i"} & set(tags)
    assert texts.count(hostile) == 3
    assert "Restored <i>." in "".join(texts)


@pytest.mark.parametrize(
    ("after", "low", "high", "expected"),
    [
        (0.7, 0.1, 0.3, "RL raised success from 50% to 70%."),
        (0.3, -0.3, -0.1, "RL lowered success from 50% to 30%."),
        (0.55, -0.1, 0.2, "RL made no clear difference: success went from 50% to 55%."),
        (0.5, -0.1, 0.1, "RL made no difference: success stayed at 50%."),
    ],
)
def test_the_verdict_follows_the_paired_interval(after, low, high, expected):
    evaluation = {"sft": {"success": 0.5}, "rl": {"success": after}}
    assert verdict(evaluation | {"rl_vs_sft": {"low": low, "high": high}}) == expected


@pytest.mark.parametrize(
    ("start", "shown"), [("Answer this ticket, briefly and politely:\n", "…"), ("Hi ", "Hi ")]
)
def test_the_list_leaves_out_a_long_start_that_all_tasks_share(start, shown):
    groups, episode = [], make_episode([0])
    for name in ("Refund", "Return"):
        turn = replace(episode.turns[0], messages=({"role": "user", "content": start + name},))
        groups.append(Group(Task(name, {}), (replace(episode, turns=(turn,)),)))
    data = json.loads(re.search('id="data">(.*)</script>', page_of(groups, groups))[1])
    assert {each["preview"] for each in data["episodes"]} == {f"{shown}Refund", f"{shown}Return"}


def episodes_with(**wins_and_tasks):
    groups = [
        Group(Task(f"{name}{index}", {"type": name}), (make_episode([index < wins]),))
        for name, (wins, tasks) in wins_and_tasks.items()
        for index in range(tasks)
    ]
    return list(to_stored(groups, True))


def test_a_task_type_is_named_only_if_it_stands_out():
    def named(**types):
        groups = group_failures(episodes_with(**types))
        return [group.title for group in groups if group.kind == "task_type"]

    assert named(a=(80, 100), b=(0, 5), c=(0, 2)) == ["It never wins tasks of type “b”"]
    assert named(a=(80, 100), b=(10, 50)) == ["It rarely wins tasks of type “b”"]
    assert named(a=(12, 20), b=(8, 20)) == named(a=(0, 20), b=(0, 20)) == []


def test_many_weak_types_do_not_hide_a_smaller_cause():
    episodes = episodes_with(good=(50, 50), **dict.fromkeys("abcdef", (0, 9)))
    episodes[-1].causes = [Cause(kind="reply_limit")]
    chosen = most_telling(group_failures(episodes), 3)
    assert [group.kind for group in chosen] == ["task_type", "task_type", "reply_limit"]
