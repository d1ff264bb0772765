"""Renders the report of given episodes."""

from trimtab.evaluation.results import Results
from trimtab.tracking.report import render_report
from trimtab.tracking.stored_episodes import to_stored

RECORDS = [{"iteration": at, "success": 0.2, "reward": at / 10} for at in range(1, 21)]
RECORDS[0]["validation_success"], RECORDS[1]["validation_success"] = 0.1, 0.5
RECORDS[1]["events"] = [{"kind": "rollback", "text": "Restored <i>."}]


def page_of(before, after, title="A run", with_text=True):
    """`before` has the warm start's groups, and `after` the RL model's."""
    results = {"base": Results(before[:1]), "sft": Results(before), "rl": Results(after)}
    evaluation = {model: each.summary() for model, each in results.items()} | {
        "rl_vs_sft": results["rl"].gain_over(results["sft"]),
        "observations": {"distinct": 1, "also_in_training": 0},
    }
    episodes = [
        episode
        for model, each in results.items()
        for episode in to_stored(each.groups, with_text, model)
    ]
    return render_report(title, evaluation, RECORDS, episodes)
