"""Checks that docs/architecture.md names only what exists, and that its example is right."""

import ast
import re
from functools import cache

import pytest

from helpers import ROOT, make_episode
from trimtab.algorithms import advantages
from trimtab.algorithms.presets import PRESETS
from trimtab.settings import Settings
from trimtab.training.settings import RLSettings

PACKAGE = ROOT / "components/trimtab"
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


@cache
def names_in(path):
    """Returns a file's top-level names, and its classes' members as `Class.member`."""

    def defined(body):
        for node in body:
            if isinstance(node, ast.ClassDef):
                yield from (f"{node.name}.{member}" for member in defined(node.body))
            if isinstance(node, ast.ClassDef | ast.FunctionDef):
                yield node.name
            elif isinstance(node, ast.AnnAssign):
                yield node.target.id

    return set(defined(ast.parse(path.read_text(encoding="utf-8")).body))


@cache
def all_names():
    qualified = {name for path in PACKAGE.rglob("*.py") for name in names_in(path)}
    return qualified | {name.rpartition(".")[2] for name in qualified}


def is_setting(key):
    section = Settings
    for part in key.split("."):
        if not (field := getattr(section, "model_fields", {}).get(part)):
            return False
        section = field.annotation
    return True


def exists(reference):
    path, _, symbol = reference.partition(":")
    if "/" in path or path.endswith((".py", ".toml")):
        found = [base / path for base in (PACKAGE, ROOT) if (base / path).exists()]
        return bool(found) and (not symbol or symbol in names_in(found[0]))
    first, *rest = reference.split(".")
    if rest and first in Settings.model_fields:
        return is_setting(reference)
    if first[0].isupper():
        return reference in all_names()
    return {first, *rest} <= all_names() | {"trimtab", "trimtab_flows", *PRESETS}


def test_every_path_symbol_and_setting_exists():
    diagram = re.search("```mermaid(.*?)```", PAGE, re.DOTALL)
    terms = re.search("## Terms in verl and TRL.*?\n## ", PAGE, re.DOTALL)[0]
    our_terms = re.sub(r"^(\|[^|]*)\|.*", r"\1", terms, flags=re.MULTILINE)
    text = PAGE.replace(diagram[0], "").replace(terms, our_terms)
    references = [each for each in re.findall("`([^`]+)`", text) if not each.startswith("[")]
    references += re.findall(r"\b[A-Z]\w+", re.sub('".*?"|TD', "", diagram[1]))
    assert len(references) > 100
    assert [each for each in references if not exists(each)] == []


@pytest.mark.parametrize(
    "wrong", ["nowhere.py", "build.py:RLTrainer", "RLTrainer.fit", "rl.epochs", "no_such_function"]
)
def test_a_wrong_reference_is_noticed(wrong):
    assert not exists(wrong)


@pytest.mark.parametrize("term", ["grpo", "step_advantages", "gigpo"])
def test_the_examples_advantages_are_what_the_code_computes(term):
    group = [([0, 1], "sa"), ([0], "s"), ([0, 0, 0, 0], "sbcd"), ([0], "s")]
    episodes = [make_episode(rewards, states=states) for rewards, states in group]
    first, second = getattr(advantages, term)(episodes, RLSettings().advantage)[:2]
    assert re.search(rf"\| `{term}` \|.*\| {first:.2f} \| {second:.2f} \|", PAGE)
