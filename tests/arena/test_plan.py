import pytest

from trimtab.algorithms.presets import PRESETS
from trimtab.arena.plan import Plan, RunMatrix, read_plan
from trimtab.errors import SettingsError
from trimtab.recipes import arena_names, recipe_text
from trimtab.settings import check_section, parse_yaml
from trimtab.training.settings import RLSettings

TUNE = {"seed": 9, "choose": {"rl.learning_rate": [1e-4, 3e-4]}}


def matrix_of(plan, recipe="tiny"):
    matrix = RunMatrix(check_section(Plan, plan, "arena.yaml"), parse_yaml(recipe_text(recipe), ""))
    matrix.check()
    return matrix


@pytest.mark.parametrize("name", arena_names())
def test_every_shipped_arena_fits_its_recipe(name):
    recipes = {"collapse": "collapse", "late-collapse": "late-collapse", "plateau": "late-collapse"}
    assert matrix_of(read_plan(name), recipes.get(name, "tiny")).all_runs()


def test_the_presets_run_as_published_whatever_the_workspaces_hyperparameters():
    specs = matrix_of(read_plan("presets")).all_runs()
    assert {spec.config for spec in specs} == set(PRESETS) - {"sampo_plus"}
    for spec in specs:
        parts = {"unit", "loss", "advantage", "filter", "kl"}
        published = RLSettings(algorithm=spec.config).model_dump(include=parts)
        assert spec.settings.rl.model_dump(include=parts) == published


def test_methods_variants_and_values_are_crossed_and_keep_the_other_settings():
    variants = {"plain": None, "bare": {"rl": {"kl": {"coef": 0}}}}
    plan = {"methods": ["grpo", "gspo"], "variants": variants, "vary": {"rl.groups": [2, 3]}}
    specs = matrix_of(plan | {"seeds": [7], "budget": {"env_steps": 500}}).all_runs()
    assert len(specs) == 8
    assert specs[-1].name == "gspo, bare, rl.groups=3, seed 7"
    rl = specs[-1].settings.rl
    assert (rl.algorithm, rl.kl.coef, rl.groups, rl.env_steps) == ("gspo", 0, 3, 500)
    assert (rl.learning_rate, rl.iterations) == (5e-4, 500)


def test_a_variant_has_its_own_budget_seeds_and_tuning():
    own_tuning = {"seed": 8, "choose": {"rl.groups": [2]}, "budget": {"iterations": 3}}
    variants = {
        "long": {"rl.env_steps": 900, "seeds": [1]},
        "fixed": {"rl.learning_rate": 0.1, "tune": "none"},
        "other": {"budget": {"iterations": 7}, "tune": own_tuning},
    }
    plan = {"variants": variants, "seeds": [0, 1], "budget": {"env_steps": 300}, "tune": TUNE}
    runs = {
        (spec.config, spec.settings.seed, spec.settings.rl.env_steps or spec.settings.rl.iterations)
        for spec in matrix_of(plan).all_runs()
    }
    assert runs == {
        *[("long", 9, 900), ("long", 1, 900), ("fixed", 0, 300), ("fixed", 1, 300)],
        *[("other", 8, 3), ("other", 0, 7), ("other", 1, 7)],
    }


def test_a_method_drops_the_workspaces_value_of_any_key_that_a_preset_sets(monkeypatch):
    plan = {"methods": ["grpo"], "seeds": [0]}
    assert "groups" in matrix_of(plan).all_runs()[0].params["rl"]
    monkeypatch.setitem(PRESETS, "wide", {"groups": 99})
    assert "groups" not in matrix_of(plan).all_runs()[0].params["rl"]


def test_a_method_with_a_kl_term_gets_the_reference_model_that_the_workspace_leaves_out():
    plan = {"methods": ["sampo_plus", "starpo_s", "grpo", "starpo_ppo"], "seeds": [0]}
    specs = matrix_of(plan, "tiny-mix").all_runs()
    assert [each.settings.rl.diagnostics.kl_reference for each in specs] == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("plan", "reason"),
    [
        ({}, "nothing to compare"),
        ({"method": ["grpo"]}, "Did you mean 'methods'"),
        ({"methods": ["grpo", "sampoo"]}, "Did you mean 'sampo'"),
        ({"methods": ["grpo"], "seeds": [1, 1]}, "lists a value twice"),
        ({"methods": ["grpo"], "budget": {"iterations": 1, "env_steps": 1}}, "either"),
        ({"methods": ["grpo"], "set": {"rl.loss.tau_pos": 2}}, "no effect on ppo"),
        ({"methods": ["grpo"], "set": {"rl.seed.x": 2}}, "unknown key 'seed'"),
        ({"methods": ["grpo"], "set": {"rl.groups.x": 2}}, "has no keys under it"),
        ({"methods": ["grpo"], "set": {"rl.loss.name": "absent.py:f"}}, "absent.py"),
        ({"methods": ["grpo"], "vary": {"rl.algorithm": ["gspo"]}}, "varied in two places"),
        ({"variants": {"a": {"rl": {"groups": 2}}}, "vary": {"rl.groups": [3]}}, "two places"),
        (
            {"methods": ["grpo"], "tune": {"seed": 0, "choose": {"rl.groups": [2]}}},
            "would be biased",
        ),
        ({"vary": {"sft.epochs": [1, 2]}}, "one warm start"),
        ({"methods": ["grpo"], "set": {"rl.iterations": 2}}, "belongs to 'budget'"),
        ({"variants": {"a": {"rl.iterations": 2, "rl.env_steps": 9}}}, "'a': budget: give either"),
        ({"variants": {"a": {"rl.iterations": 2, "budget": {"iterations": 3}}}}, "has both"),
        ({"variants": {"a": {"seeds": [9]}}, "tune": TUNE}, "would be biased"),
        ({"variants": {"a": {"rl": {"learning_rate": 0.1}}}, "tune": TUNE}, "two places"),
        ({"methods": ["grpo", "gspo"], "baseline": "grp"}, "Did you mean 'grpo'"),
        ({"vary": {"env.boxes": [1, 2]}}, "make other tasks"),
        ({"vary": {"rl.groups": []}}, "at least 1 item"),
        ({"vary": {"rl.processes": [1, 2]}}, "is one process"),
        ({"variants": {"a": {"sampler": {"engine": "vllm", "servers": ["http://a"]}}}}, "share"),
    ],
)
def test_a_plan_that_makes_no_sense_is_refused_before_anything_runs(plan, reason):
    with pytest.raises(SettingsError, match=reason):
        matrix_of(plan)
