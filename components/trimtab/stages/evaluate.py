"""Evaluates the base, SFT and RL models on the test tasks, each reloaded from disk."""

from pathlib import PurePath

from trimtab.datasets.storage import read_episodes
from trimtab.envs.agent import AgentSettings
from trimtab.errors import TransientError
from trimtab.evaluation.contamination import count_contamination, observation_hashes
from trimtab.models.card import ModelCard
from trimtab.stages.context import Context
from trimtab.tracking.group_samples import read_spread_samples
from trimtab.tracking.report import render_report
from trimtab.tracking.stored_episodes import StoredEpisode, to_stored, write_stored
from trimtab.utils.files import read_json, read_jsonl, write_json, write_text

_SHOWN_ITERATIONS = 20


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
    write_json(workspace.reports / "evaluation.json", measured | build.versions())
    tested = {"base": base, "sft": sft, "rl": rl}
    episodes = [
        each
        for model, results in tested.items()
        for each in to_stored(results.groups, settings.tracking.episode_text, model)
    ]
    write_stored(workspace.test_episodes, episodes)
    records = read_jsonl(workspace.reports / "rl.jsonl")
    # RL may have stored its groups before `episode_text` was turned off.
    episodes += [
        each if settings.tracking.episode_text else each.without_text()
        for each in read_spread_samples(workspace.group_samples, records, _SHOWN_ITERATIONS)
    ]
    envs = ", ".join(settings.weights) or PurePath(settings.env.name).name
    title = f"{settings.model.name} on {envs}"
    write_text(workspace.reports / "index.html", render_report(title, measured, records, episodes))
    if context.in_pipeline:
        _log_to_mlflow(context, episodes)


def _log_to_mlflow(context: Context, episodes: list[StoredEpisode]) -> None:
    """Attaches the evaluation and the episodes to the run that trained the RL model."""
    # `trimtab.train` must not import MLflow.
    from trimtab.tracking.runs import attach_evaluation, find_producing_run
    from trimtab.tracking.store import open_store
    from trimtab.tracking.traces import log_traces

    workspace, name = context.workspace, context.settings.registry.name
    try:
        with open_store(workspace.state) as store:
            card = ModelCard.read(workspace.model("rl"))
            run_id = find_producing_run(store, name, card.stage, card.key)
            attach_evaluation(store, run_id, workspace.reports)
            if limit := context.settings.tracking.max_traces:
                context.callback.on_message("The report is ready. Logging its episodes to MLflow.")
                parts = context.settings.parts.items()
                agents = {name for name, part in parts if isinstance(part.env, AgentSettings)}
                context.callback.on_message(log_traces(store, run_id, episodes, limit, agents))
    except TransientError:
        context.callback.on_message("MLflow is out of reach. It gets the results with the model.")
