"""Plays the test tasks with the base, SFT and RL models, each reloaded from disk."""

from typing import Any

from trimtab.build import Builder
from trimtab.datasets.storage import read_episodes
from trimtab.evaluation.contamination import count_contamination, observation_hashes
from trimtab.stages.context import Context
from trimtab.tracking.report import render_report
from trimtab.utils.files import read_json, read_jsonl, write_json, write_text
from trimtab.utils.hashing import digest


def run(context: Context) -> None:
    settings, workspace = context.settings, context.workspace
    build, tasks = context.build, context.tasks("test")
    base = build.evaluate(build.base_policy(), tasks, "base")
    sft = build.evaluate(build.policy(workspace.model("sft")), tasks, "sft")
    rl = build.evaluate(build.policy(workspace.model("rl")), tasks, "rl")
    trained_on = observation_hashes(read_episodes(workspace.demos))
    trained_on.update(read_json(workspace.rl_observations)["hashes"])
    measured = {
        "base": base.summary(),
        "sft": sft.summary(),
        "rl": rl.summary(),
        "rl_vs_sft": rl.gain_over(sft),
        "observations": count_contamination(rl.episodes, trained_on),
    }
    write_json(workspace.reports / "evaluation.json", measured | versions(build))
    records = read_jsonl(workspace.reports / "rl.jsonl")
    title = f"{settings.model.name} on {settings.env.name}"
    shown = rl.episodes if settings.tracking.episode_text else []
    page = render_report(title, measured, records, sft.episodes, shown)
    write_text(workspace.reports / "index.html", page)
    if context.in_pipeline:
        from trimtab.stages.tracked import log_evaluation

        log_evaluation(context)


def versions(build: Builder) -> dict[str, Any]:
    """What a score is a score of."""
    settings = build.settings
    return {
        "env": {"name": settings.env.name, "version": build.make_env().version},
        "judges": {
            name: {"model": reward.judge.model, "prompt": digest(reward.judge.prompt)}
            for name, reward in settings.rewards.items()
            if reward.judge
        },
    }
