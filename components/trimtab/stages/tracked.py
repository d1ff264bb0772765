"""Records a pipeline stage in MLflow. `trimtab.train` never imports this module."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from trimtab.callbacks import Callback
from trimtab.errors import TransientError
from trimtab.models.card import ModelCard
from trimtab.stages.context import Context
from trimtab.tracking.callback import MlflowCallback
from trimtab.tracking.provenance import COMMIT_TAG, git, locked_hashes
from trimtab.tracking.runs import attach_evaluation, find_producing_run, flush_pending_runs, running
from trimtab.tracking.store import open_store

_PACKAGES = ("trimtab", "torch", "transformers", "deepspeed")


@contextmanager
def mlflow_run(context: Context, attempt_id: str) -> Iterator[Callback]:
    """Opens or reopens the run of a training stage, and yields the callback that logs to it."""
    settings, root = context.settings, context.workspace.root
    with open_store(context.workspace.state) as store:
        flush_pending_runs(store)
        with running(store, settings.registry.name, context.stage, context.key, attempt_id) as run:
            hashes = {f"dvc.{k}": v for k, v in locked_hashes(root).items() if k in context.inputs}
            run.describe(context.own_settings, code_tags(context) | hashes)
            run.tag("trimtab.processes", str(context.ranks.size))
            run.log_text("settings.json", json.dumps(settings.model_dump(mode="json"), indent=2))
            yield MlflowCallback(run, settings.tracking.episode_text)


def log_evaluation(context: Context) -> None:
    """Attaches the evaluation to the run that trained the RL model."""
    workspace, name = context.workspace, context.settings.registry.name
    try:
        with open_store(workspace.state) as store:
            card = ModelCard.read(workspace.model("rl"))
            run_id = find_producing_run(store, name, card.stage, card.key)
            attach_evaluation(store, run_id, workspace.reports)
    except TransientError:
        context.callback.on_message("MLflow is out of reach. It gets the results with the model.")


def code_tags(context: Context) -> dict[str, str]:
    """Returns MLflow tags for the versions of the libraries, the environment and the commit."""
    tags = {f"version.{package}": version(package) for package in _PACKAGES}
    tags["version.code"] = context.fingerprint["code"]
    tags["version.env"] = context.build.make_env().version
    if commit := git(context.workspace.root, "rev-parse", "--verify", "--quiet", "HEAD"):
        tags[COMMIT_TAG] = commit.strip()
    return tags
