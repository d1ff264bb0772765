"""How a mixture's settings are read, and what its stages depend on."""

from dataclasses import replace
from pathlib import Path

import pytest

from helpers import DESK, ROOT
from trimtab.build import Builder
from trimtab.errors import SettingsError
from trimtab.settings import check_settings
from trimtab.stages.context import Context, stage_names
from trimtab.workspace import Workspace

LAKE = {"env": {"name": "frozenlake"}}
AGENT = {"env": {"name": "agent", "run": "agent.py:run", "tasks": "tasks.jsonl"}}


def mix(parts, **top):
    given = {"model": {"name": "scratch"}, "env": {"name": "mix", "parts": parts}}
    return check_settings(given | top, "params.yaml")


def alone(**sections):
    return check_settings({"model": {"name": "scratch"}} | sections, "params.yaml")


def test_a_part_has_the_settings_that_would_train_it_alone():
    top = {"rollout": {"max_reply_tokens": 9}, "prompt": {"thinking": False}}
    own = {"rollout": {"max_turns": 3}, "rewards": {"env": {"weight": 2}}}
    settings = mix({"lake": LAKE | own, "desk": {"env": DESK}, "bot": AGENT}, **top)
    both = {"rollout": top["rollout"] | own["rollout"]}
    baseline = {"rl": {"advantage": {"stats_over": "episode"}}}  # An agent's default.
    expected = {
        "bot": alone(**AGENT, **top),
        "desk": alone(env=DESK, **top, **baseline),
        "lake": alone(**LAKE | top | own | both | baseline),
    }
    stored = check_settings(settings.model_dump(mode="json"), "MLflow")
    for name, part in settings.parts.items():
        assert part.model_dump() == expected[name].model_dump()
        assert stored.parts[name].model_dump(exclude={"workers"}) == part.model_dump(
            exclude={"workers"}
        )


def test_another_source_inherits_no_teacher():
    top = {
        "collect": {"source": "teacher", "teacher": {"model": "big"}, "tasks": 7},
        "endpoints": {"teacher": {"url": "http://127.0.0.1:1"}},
    }
    parts = mix({"a": LAKE, "b": LAKE | {"collect": {"source": "expert"}}}, **top).parts
    assert parts["a"].collect.teacher.model == "big"
    assert (parts["b"].collect.teacher, parts["b"].collect.tasks) == (None, 7)


@pytest.mark.parametrize(
    ("parts", "top", "message"),
    [
        ({}, {}, "env.parts: should name one or more parts"),
        ([LAKE], {}, "env.parts: should name one or more parts"),
        ({"a/b": LAKE}, {}, "'a/b' cannot name a part"),
        ({1: LAKE}, {}, "1 cannot name a part"),
        ({"a": None}, {}, "env.parts.a.env is required"),
        ({"a": "sokoban"}, {}, "env.parts.a should be a section"),
        ({"a-1": LAKE | {"weight": 0}}, {}, "env.parts.a-1.weight should be greater than 0"),
        ({"a": LAKE | {"wieght": 1}}, {}, "env.parts.a: unknown key 'wieght'. Did you mean"),
        ({"a": {"env": {"name": "sokobam"}}}, {}, "env.parts.a.env: unknown environment"),
        ({"a": {"env": {"name": "frozenlake", "sise": 3}}}, {}, "a.env: unknown key 'sise'"),
        ({"a": LAKE | {"rollout": {"max_turn": 1}}}, {}, "a.rollout: unknown key 'max_turn'"),
        ({"a": LAKE}, {"rollout": {"max_turn": 1}}, "yaml: rollout: unknown key 'max_turn'"),
        ({"a": {"env": {"name": "mix", "parts": {"b": LAKE}}}}, {}, "cannot be a mixture"),
        ({"a": LAKE | {"rollout": {"temperature": 2}}}, {}, "all parts share rollout.temperature"),
        ({"a": LAKE | {"rewards": {"speed": {}}}}, {}, "env.parts.a: rewards.speed has no"),
        ({"a": AGENT}, {"collect": {"source": "expert"}}, "a: collect.source: an agent has no"),
        ({"a": LAKE}, {"collect": {"source": "logs", "logs": "x"}}, "logs belong to one part"),
        ({"a": LAKE}, {"promotion": {"metric": "speed"}}, "no metric or reward 'speed'"),
        ({"a": LAKE, "b": AGENT}, {"rl": {"replay": {"ratio": 1, "expert": True}}}, "the part 'b'"),
    ],
)
def test_a_mistake_gets_one_message_that_names_its_place(parts, top, message):
    with pytest.raises(SettingsError) as refusal:
        mix(parts, **top)
    assert message in str(refusal.value)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("prompt", "history", 0),
        ("prompt", "system", "Walk."),
        ("prompt", "actions_per_turn", 2),
        ("collect", "source", "expert"),
    ],
)
def test_a_key_that_does_not_suit_a_part_is_traced_to_the_top_level(section, key, value):
    given = {section: {key: value}}
    with pytest.raises(
        SettingsError, match=f"inherits the top-level {section}.{key}. Set env.parts.b"
    ):
        mix({"a": LAKE, "b": AGENT}, **given)
    with pytest.raises(SettingsError) as refusal:
        mix({"a": LAKE, "b": AGENT | given})
    assert "inherits" not in str(refusal.value)


def test_tasks_keep_their_splits_and_equal_ids_do_not_collide(tmp_path):
    sizes = {"train": 20, "validation": 5, "test": 5}
    other = {"test_share": 0.4, "test": 9}
    lists = Builder(
        mix({"a": LAKE, "b": LAKE | {"tasks": other}}, tasks=sizes), tmp_path
    ).task_lists()
    for name, own in (("a", sizes), ("b", sizes | other)):
        for split, tasks in Builder(alone(**LAKE, tasks=own), tmp_path).task_lists().items():
            assert [task.alone for task in lists[split] if task.part == name] == tasks
    tasks = [task for each in lists.values() for task in each]
    assert len({task.alone.id for task in tasks}) < len({task.id for task in tasks}) == len(tasks)


def test_a_change_to_a_part_changes_only_the_stages_that_read_it(tmp_path):
    code, tasks = tmp_path / "guess.py", tmp_path / "tasks.jsonl"
    code.write_text((ROOT / "examples/guess.py").read_text())
    tasks.write_text('{"top": 5, "secret": 1}\n')
    guess = {"env": {"name": f"{code}:Guess", "tasks": str(tasks)}}

    def fingerprints(parts, **top):
        context = Context("tasks", Workspace(tmp_path), mix(parts, **top))
        return {stage: replace(context, stage=stage).fingerprint for stage in stage_names()}

    def changed(own=None, **top):
        after = fingerprints({"lake": LAKE, "guess": guess | (own or {})}, **top)
        return {stage for stage in before if before[stage] != after[stage]}

    before, stages = fingerprints({"guess": guess, "lake": LAKE}), {*stage_names()}
    assert changed() == changed({"weight": 1, "rollout": {"max_turns": 15}}) == set()
    assert changed({"weight": 2}) == {"rl"}
    assert changed({"tasks": {"test": 3}}) == changed(tasks={"test": 3}) == {"tasks"}
    assert changed({"collect": {"tasks": 3}}) == {"collect", "validate_demos"}
    assert changed({"rollout": {"max_turns": 3}}) == stages - {"tasks"}
    tasks.write_text('{"top": 5, "secret": 2}\n')
    assert changed() == {"tasks"}
    hashed = Context("rl", Workspace(tmp_path), mix({"guess": guess, "lake": LAKE})).code_hashes
    assert [Path(name).name for name in hashed] == ["guess.py"]
