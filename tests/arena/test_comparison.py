import json
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit

from trimtab.arena.comparison import paired_difference
from trimtab.arena.plan import Plan, RunMatrix
from trimtab.arena.report import write_report
from trimtab.datasets.tasks import write_tasks
from trimtab.episodes import Task
from trimtab.evaluation.intervals import paired_interval, seed_and_task_interval, success_interval
from trimtab.recipes import recipe_text
from trimtab.settings import parse_yaml


def simulate(rng, seeds, tasks, seed_std, task_std):
    """Draws the wins of two equally good configurations, which seeds and tasks may favour."""
    difficulty = rng.normal(0, 1.5, tasks)
    logits = difficulty + rng.normal(0, seed_std, (2, seeds, 1))
    logits += rng.normal(0, task_std, (2, 1, tasks))
    ours, theirs = rng.random(logits.shape) < expit(logits)
    return ours.astype(float) - theirs


@pytest.mark.parametrize(
    ("seeds", "tasks", "seed_std", "task_std"),
    [(2, 256, 0.4, 0), (3, 256, 0.1, 1), (5, 256, 0.5, 0), (10, 64, 0, 3), (5, 128, 0.2, 2)],
)
def test_the_interval_covers_the_truth_whichever_noise_dominates(seeds, tasks, seed_std, task_std):
    rng = np.random.default_rng(0)
    draws = (simulate(rng, seeds, tasks, seed_std, task_std) for _ in range(600))
    intervals = [seed_and_task_interval(each) for each in draws]
    assert 0.93 <= np.mean([low <= 0 <= high for _, low, high in intervals]) < 1


def test_the_interval_matches_a_case_worked_by_hand():
    # The seeds' means are 0.5, 0.25 and 0, whose standard error is 0.25 / sqrt(3). The tasks' means
    # are 2/3, 1/3, 0 and 0, with the variance 0.0764 * 400 / 399. The residuals' squares sum to
    # 83.33, so the tasks' own variance is 0.0766 - 83.33 / (2 * 399) / 3 = 0.0418.
    differences = np.tile([[1, 1, 0, 0], [1, 0, 0, 0], [0, 0, 0, 0]], 100)
    margin = np.hypot(4.3027 * 0.25 / 3**0.5, 1.96 * (0.0418 / 400) ** 0.5)
    expected = (0.25, 0.25 - margin, 0.25 + margin)
    assert seed_and_task_interval(differences) == pytest.approx(expected, abs=1e-4)


def test_runs_pair_by_seed_and_task_and_one_seed_covers_tasks_only():
    ours = {0: {"a": 1, "b": 1}, 1: {"a": 1, "b": 0, "broken": 1}}
    found = paired_difference(ours, {1: {"b": 0, "a": 0}, 2: {"a": 1, "b": 1}})
    assert (found.seeds, found.tasks, found.covers) == ([1], 2, "tasks only")
    assert (found.interval, found.verdict) == (paired_interval([1, 0]), "within the noise")
    assert paired_difference(ours, {2: {"a": 1}}) is None


def finished(spec, wins, tasks):
    """Stands in for a finished trial, whose policies won the first `wins` of 200 tasks."""
    by_task = {str(task): float(task < wins) for task in range(200)}
    score = dict(
        zip(("success", "low", "high"), success_interval([*by_task.values()]), strict=True)
    )
    steps = spec.settings.rl.env_steps
    result = dict.fromkeys(["iterations", "optimizer_steps", "tokens_sampled", "best_iteration"], 2)
    result |= {
        "last": score,
        "best": score,
        "collapsed": False,
        "rollbacks": 0,
        "ended_by": "budget",
    }
    result |= {"env_steps": steps, "seconds": 50, "wall_seconds": 60, "cpu_seconds": 30}
    return SimpleNamespace(
        spec=spec,
        key=f"key{wins}",
        is_done=True,
        result=result,
        by_task={"last": by_task, "best": by_task},
        records=[
            {"iteration": 1, "env_steps": steps // 2, "validation_success": 0.1},
            {"iteration": 2, "env_steps": steps, "validation_success": wins / 200},
        ],
        fresh_tasks=tasks,
        context=SimpleNamespace(settings=spec.settings, tasks=lambda split: []),
    )


def test_the_report_says_which_differences_are_within_the_noise(tmp_path):
    wins = {"long": [160, 164, 162], "<base>": [100, 108, 104], "same": [106, 100, 109], "old": [9]}
    variants = {"long": {"rl.env_steps": 900}, "<base>": {}, "same": {}, "old": {"seeds": [0]}}
    plan = Plan(variants=variants, budget={"env_steps": 300}, baseline="<base>")
    matrix = RunMatrix(plan, parse_yaml(recipe_text("tiny"), ""))
    write_tasks(tasks := tmp_path / "tasks.jsonl", [Task("0", {})])
    specs = matrix.all_runs()
    trials = [finished(each, wins[each.config][each.params["seed"]], tasks) for each in specs]
    trials[-1].by_task = None
    del trials[-1].result["cpu_seconds"], trials[-1].result["wall_seconds"]
    write_report(tmp_path, matrix, trials, {})

    results = json.loads((tmp_path / "results.json").read_text())
    pairs = {(each["contestant"], each["against"]): each["best"] for each in results["pairs"]}
    assert (results["baseline"], len(pairs), pairs["old", "<base>"]) == ("<base>", 12, None)
    assert pairs["long", "<base>"]["difference"] == pytest.approx(0.29)
    names = [("long", "<base>"), ("<base>", "long"), ("same", "<base>")]
    assert [pairs[each]["verdict"] for each in names] == ["ahead", "behind", "within the noise"]
    long, *_, old = results["contestants"]
    assert long["curve"][-1] == pytest.approx(
        {"env_steps": 900, "mean": 0.81, "min": 0.8, "max": 0.82}
    )
    assert (long["env_steps"], long["wall_seconds"], long["cpu_seconds"]) == (900, 60, 30)
    assert (old["wall_seconds"], old["cpu_seconds"]) == (50, None)
    page = (tmp_path / "index.html").read_text()
    assert "Difference from &lt;base&gt;" in page
    assert "<base>" not in page
    assert "delete .trimtab/arena/key9 " in page
