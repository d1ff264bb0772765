"""Tests how a user's own environment is found, checked and fingerprinted."""

import os
import shutil

import pytest

from helpers import ROOT
from workspaces import call, make_workspace, read, refusal

GUESS = (ROOT / "examples/guess.py").read_text()


@pytest.mark.parametrize("name", [f"{ROOT}/examples/guess.py:Guess", "sokoban", "bandit"])
def test_valid_environments_pass_the_check_without_a_workspace(tmp_path, name):
    output = call(tmp_path, "trimtab", "check-env", name).stdout
    assert output.count("ok     ") == 7
    assert "expert: won 8 of 8" in output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('Observation("Guess."', "Observation(str(__import__('random').random())", "two outcomes"),
        ("action.isdecimal()", "True", "ValueError: invalid literal"),
        ('Step(Observation("That is no number."))', "'no', 0, False", "returned tuple"),
        ('Observation("That is no number.")', "'No.'", "str in place of an Observation"),
        ('Observation("That is no number.")', "Observation('No.'), 1e999", "finite number"),
        ("top=top,", "top=top, pid=__import__('os').getpid(),", "Another process gets other"),
        ("Task.of(top=top, secret=secret)", "Task('same', {'top': top})", "have the id same"),
        ("def step(", "def stpe(", "lacks step"),
        ("class Guess(Environment)", "class Guess", "subclass of trimtab.Environment"),
        ("class Guess(", "class Gues(", "Did you mean 'Gues'"),
        ("from trimtab", "import absent\nfrom trimtab", "'absent' (mine.py, line 3)"),
        ("from trimtab", "from from", "SyntaxError"),
    ],
    ids=range(12),
)
def test_the_check_names_each_violation(tmp_path, old, new, message):
    (tmp_path / "mine.py").write_text(GUESS.replace(old, new))
    assert message in refusal(tmp_path, "trimtab", "check-env", "mine.py:Guess")


def test_the_determinism_check_skips_a_nondeterministic_environment(tmp_path):
    nondeterministic = GUESS.replace('"Guess."', "str(__import__('random').random())")
    (tmp_path / "mine.py").write_text(nondeterministic + "    deterministic = False\n")
    assert "not tested" in call(tmp_path, "trimtab", "check-env", "mine.py:Guess").stdout


def test_close_may_assume_that_reset_was_called(tmp_path):
    (tmp_path / "mine.py").write_text(GUESS + "    def close(self): del self.secret\n")
    assert "expert: won 8 of 8" in call(tmp_path, "trimtab", "check-env", "mine.py:Guess").stdout


def test_an_installed_entry_point_is_found_by_its_name(tmp_path):
    shutil.copy(ROOT / "examples/guess.py", tmp_path / "guessing.py")
    (info := tmp_path / "guessing-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: guessing\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[trimtab.environments]\nguess = guessing:Guess\n")
    output = call(tmp_path, "trimtab", "check-env", "guess", PYTHONPATH=str(tmp_path)).stdout
    assert "expert: won 8 of 8" in output


def test_editing_a_file_reruns_the_stages_that_depend_on_it(tmp_path):
    folder = make_workspace(
        tmp_path / "own",
        env={"name": "mine.py:Guess", "tasks": "tasks.jsonl"},
        rewards={"bonus": {"function": "bonus.py:bonus"}},
    )
    files = {
        "mine.py": f"{GUESS}\nimport helper\n",
        "helper.py": "",
        "bonus.py": "def bonus(task, episode): return 1\n",
        "tasks.jsonl": '{"top": 9, "secret": 1}\n',
        "unrelated.py": "",
    }
    for name, text in files.items():
        (folder / name).write_text(text)

    def fingerprints():
        call(folder, "trimtab", "stage", "fingerprint")
        return {path.stem: read(path) for path in folder.glob(".trimtab/fingerprints/*")}

    changed, before = {}, fingerprints()
    for name, text in files.items():
        (folder / name).write_text(text + os.linesep)
        after = fingerprints()
        changed[name], before = {stage for stage in after if after[stage] != before[stage]}, after
    rollout_stages = {"collect", "validate_rollouts", "rl", "evaluate"}
    assert changed == {
        **dict.fromkeys(["mine.py", "helper.py"], rollout_stages | {"tasks", "sft"}),
        "bonus.py": rollout_stages,
        "tasks.jsonl": {"tasks"},
        "unrelated.py": set(),
    }
