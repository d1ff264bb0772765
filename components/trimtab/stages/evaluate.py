"""Plays the test tasks with the base, SFT and RL models, each reloaded from disk."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from trimtab.datasets.storage import read_episodes
from trimtab.endpoints.chat import Chat
from trimtab.endpoints.client import Client
from trimtab.endpoints.settings import find_endpoint
from trimtab.episodes import Task
from trimtab.errors import TransientError
from trimtab.evaluation.overlap import count_overlap, observation_hashes
from trimtab.evaluation.results import Results, evaluate
from trimtab.files import read_json, read_jsonl, write_json, write_text
from trimtab.hashing import derive_seed, digest
from trimtab.policy.card import ModelCard
from trimtab.policy.model import Policy
from trimtab.rollout.actor import Actor
from trimtab.rollout.hosted import HostedActor
from trimtab.rollout.loop import Rollouts
from trimtab.stages.context import Context
from trimtab.stages.models import load_base, load_model
from trimtab.stages.playing import make_rollouts
from trimtab.stages.sampling import Sampling
from trimtab.tracking.report import render_report
from trimtab.tracking.runs import attach_evaluation, run_that_made
from trimtab.tracking.store import open_store


def run(context: Context) -> None:
    settings, workspace = context.settings, context.workspace
    with Sampling(context) as sampling:
        play = partial(play_model, context, sampling, context.tasks("test"))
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
    shown = rl.episodes if settings.tracking.episode_text else []
    page = render_report(title, measured, records, sft.episodes, shown)
    write_text(workspace.reports / "index.html", page)
    try:
        with open_store(workspace.state) as store:
            card = ModelCard.read(workspace.model("rl"))
            run_id = run_that_made(store, settings.registry.name, card.stage, card.key)
            attach_evaluation(store, run_id, workspace.reports)
    except TransientError:
        context.reporter.message("MLflow is out of reach. It gets the results with the model.")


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


def play_model(
    context: Context, sampling: Sampling, tasks: Sequence[Task], policy: Policy, name: str
) -> Results:
    actor = sampling.actor(policy, context.settings.evaluate.temperature)
    return _play(context, make_rollouts(context, policy.prompt), actor, tasks, name)


def play_hosted(context: Context, endpoint: str, model: str, options: Mapping[str, Any]) -> Results:
    """No answer is kept, since another model may have the same name tomorrow."""
    settings, rollouts = context.settings, make_rollouts(context)
    chat = Chat(Client(endpoint, find_endpoint(settings.endpoints, endpoint)), model)
    options = {"temperature": settings.evaluate.temperature, **options}
    actor = HostedActor(chat, rollouts.prompts.format, options)
    return _play(context, rollouts, actor, context.tasks("test"), model)


def _play(
    context: Context, rollouts: Rollouts, actor: Actor, tasks: Sequence[Task], name: str
) -> Results:
    repeats, seed = context.settings.evaluate.episodes_per_task, context.settings.seed
    label = f"evaluate {name}"
    return evaluate(
        rollouts, actor, tasks, repeats, derive_seed(seed, "test"), label, context.reporter
    )
