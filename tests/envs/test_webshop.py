"""Tests WebShop against recordings of the original implementation."""

import json
import shutil
from dataclasses import replace

import pytest

from helpers import make_env, read_packed, shared_data, webshop_settings
from trimtab.datasets.settings import TaskSettings
from trimtab.datasets.tasks import split_tasks
from trimtab.envs.webshop.nouns import load_nouns
from trimtab.envs.webshop.scoring import PurchaseScorer
from trimtab.episodes import Task
from trimtab.errors import DataError, SettingsError

pytestmark = pytest.mark.conformance
ALL = TaskSettings(train=9999, validation=9999, test=9999)


def shop(**settings):
    return make_env(**webshop_settings() | settings)


def recorded(name):
    return read_packed(shared_data(f"webshop/reference/{name}.gz"))


def as_goal(theirs):
    names = {
        "instruction": "instruction_text",
        "price_cap": "price_upper",
        "options": "goal_options",
    }
    return theirs | {ours: theirs[name] for ours, name in names.items()}


def test_prices_and_goals_are_the_originals_in_their_order():
    catalogue, prices = shop().catalogue, recorded("prices_seed233.json")
    assert {asin: catalogue.product(asin).price for asin in prices} == prices
    fields = ("asin", "instruction", "price_cap", "options")
    assert [[task.data[name] for name in fields] for task in shop().tasks()] == [
        [as_goal(goal)[name] for name in fields] for goal in recorded("goals_seed233.jsonl")
    ]


def test_the_state_holds_the_chosen_options_which_the_page_does_not_show():
    env = shop()
    for task in env.tasks():
        env.reset(task, 0)
        keys, texts = [env.identify_state()], []
        while (action := env.expert_action()) not in (None, "click[buy now]"):
            texts.append(env.step(action).observation.text)
            keys.append(env.identify_state())
            env.step("click[nothing]")
            assert env.identify_state() == keys[-1]
        if env.browser.chosen:
            break
    assert texts[-1] == texts[-2]
    assert len(set(keys)) == len(keys)
    for action, key in (("click[< prev]", keys[1]), ("click[back to search]", keys[0])):
        env.step(action)
        assert env.identify_state() == key


def test_purchases_score_as_in_the_original():
    env = shop()
    scorer, product = (
        PurchaseScorer(env.catalogue.colours, load_nouns(env.settings.nouns)),
        env.catalogue.product,
    )
    for case in recorded("reward_cases.jsonl"):
        goal, bought = as_goal(case["goal"]), replace(product(case["asin"]), price=case["price"])
        score = scorer.score(goal, product(goal["asin"]), bought, case["options"].values())
        assert score == pytest.approx(case["reward"]), case


def test_search_finds_lucenes_first_page():
    search, cases = shop().catalogue.search, recorded("search_cases.jsonl")
    same = [search(case["query"])[:10] == [hit[0] for hit in case["hits"][:10]] for case in cases]
    assert sum(same) >= 0.98 * len(cases)


def test_recorded_episodes_give_the_same_pages_and_rewards():
    for episode in recorded("episodes.jsonl"):
        env, goal = shop(), as_goal(episode["goal"])
        env.reset(Task("task", goal), 0)
        heading = ["Instruction:", goal["instruction"]]
        for step in [episode | {"action": "", "reward": 0, "done": False}, *episode["steps"]]:
            result = env.step(step["action"])
            assert (result.done, result.score) == (step["done"], pytest.approx(step["reward"]))
            assert result.reward == 10 * result.success == 10 * (step["reward"] == 1)
            if not result.done:
                title = ["WebShop"] if env.browser.hits is None else []
                assert (
                    " [SEP] ".join(title + heading + env.browser.page_texts) == step["observation"]
                )
                assert env.browser.clickable == step["available"]["clickables"]


@pytest.mark.parametrize(("split", "field"), [("product", "asin"), ("goal", "instruction")])
def test_splits_share_no_value_of_the_split_field(split, field):
    values = [
        {task.data[field] for task in own} for own in split_tasks(shop(split=split), ALL).values()
    ]
    assert sum(map(len, values)) == len(set.union(*values))


def test_the_papers_split_leaks_and_is_marked_in_the_version():
    env = shop(split="paper_leaky")
    lists = split_tasks(env, ALL)
    trained = {task.data["asin"] for task in lists["train"]}
    assert [task.id for task in lists["test"]] == [*dict.fromkeys(t.id for t in env.tasks()[:500])]
    assert sum(task.data["asin"] in trained for task in lists["test"]) > 450
    assert "leaky" in env.version


@pytest.mark.parametrize("settings", [{}, {"view": "compact", "page_size": 3}, {"goals": "human"}])
def test_the_expert_mostly_wins(settings):
    def wins(task):
        env = shop(**settings)
        env.reset(task, 0)
        while action := env.expert_action():
            if (step := env.step(action)).done:
                return step.success
        return False

    tasks = shop(**settings).tasks()[:60]
    assert sum(map(wins, tasks)) > len(tasks) / 2


def test_the_upstream_files_work_and_damaged_or_missing_ones_are_named(tmp_path):
    with pytest.raises(DataError, match="trimtab data fetch webshop"):
        shop(data=str(tmp_path)).tasks()
    shutil.copy(shared_data("webshop/items_ins_v2_1000.json"), tmp_path)
    (tmp_path / "normalize.py").write_text("raise SystemExit\nCOLOR_SET = ['red', 'tan']\n")
    products = json.dumps(read_packed(shared_data("webshop/items_shuffle_1000.json.gz"))[:30])
    (tmp_path / "items_shuffle_1000.json").write_text(products[:5000])
    with pytest.raises(DataError, match=r"Cannot read .*items_shuffle_1000.json"):
        shop(data=str(tmp_path)).tasks()
    (tmp_path / "items_shuffle_1000.json").write_text(products, encoding="utf-8-sig")
    env = shop(data=str(tmp_path), nouns="approximate")
    assert env.tasks()
    assert (env.catalogue.colours, env.version) == (["red", "tan"], "1+approximate-nouns")
    with pytest.raises(SettingsError, match="spacy download"):
        shop(nouns="no_such_model").prepare()
