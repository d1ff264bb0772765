"""Plays the test tasks with the base, SFT and RL models, each reloaded from disk."""

from functools import partial
from typing import Any

from trimtab.datasets.storage import read_episodes
from trimtab.evaluation.overlap import count_overlap, observation_hashes
from trimtab.evaluation.results import Results, evaluate
from trimtab.files import read_json, read_jsonl, write_json, write_text
from trimtab.hashing import derive_seed, digest
from trimtab.policy.card import ModelCard
from trimtab.policy.model import Policy
from trimtab.stages.context import Context
from trimtab.stages.models import load_base, load_model
from trimtab.stages.playing import make_rollouts
from trimtab.stages.sampling import Sampling
from trimtab.tracking.report import render_report
from trimtab.tracking.runs import flatten, run_that_made
from trimtab.tracking.store import open_store


def run(context: Context) -> None:
    settings, workspace = context.settings, context.workspace
    with Sampling(context) as sampling:
        play = partial(play_test_tasks, context, sampling)
        base = play(load_base(context), "base")
        sft = play(load_model(context, workspace.model("sft")), "sft")
        rl = play(load_model(context, workspace.model("rl")), "rl")
    trained_on = observation_hashes(read_episodes(workspace.demos))
    trained_on.update(read_json(workspace.rl_observations)["hashes"])
    measured = {
        "base": base.summary(),
        "sft": sft.summary(),
        "rl": rl.summary(),
        "rl_vs_sft": rl.gain_over(sft),
        "observations": count_overlap(rl.episodes, trained_on),
    }
    write_json(workspace.reports / "evaluation.json", measured | versions(context))
    records = read_jsonl(workspace.reports / "rl.jsonl")
    title = f"{settings.model.name} on {settings.env.name}"
    page = render_report(title, measured, records, sft.episodes, rl.episodes)
    write_text(workspace.reports / "index.html", page)
    _add_to_rl_run(context, measured)


def versions(context: Context) -> dict[str, Any]:
    """What a score is a score of."""
    settings = context.settings
    return {
        "env": {"name": settings.env.name, "version": context.make_env().version},
        "judges": {
            name: {"model": reward.judge.model, "prompt": digest(reward.judge.prompt)}
            for name, reward in settings.rewards.items()
            if reward.judge
        },
    }


def play_test_tasks(context: Context, sampling: Sampling, policy: Policy, name: str) -> Results:
    settings, rollouts = context.settings.evaluate, make_rollouts(context, policy.prompt)
    return evaluate(
        rollouts,
        sampling.actor(policy, settings.temperature),
        context.tasks("test"),
        settings.episodes_per_task,
        derive_seed(context.settings.seed, "test"),
        f"evaluate {name}",
        context.reporter,
    )


def _add_to_rl_run(context: Context, measured: dict[str, Any]) -> None:
    card = ModelCard.read(context.workspace.model("rl"))
    with open_store(context.workspace.state) as store:
        mlflow_run = run_that_made(store, context.settings.registry.name, card.stage, card.key)
        mlflow_run.log_metrics(flatten(measured, "test."))
        for name in ("evaluation.json", "index.html"):
            mlflow_run.log_file(context.workspace.reports / name)
