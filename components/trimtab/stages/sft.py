"""Clones the demonstrations. With none, `model.warm_start` or the base model passes through."""

from contextlib import ExitStack

from trimtab.datasets.storage import read_episodes
from trimtab.datasets.verdicts import require_passed
from trimtab.episodes import turns_of
from trimtab.policy.weights import export
from trimtab.reporting import SILENT
from trimtab.stages.context import Context
from trimtab.stages.models import load_start, make_card, make_trainable
from trimtab.stages.tracked import RunReporter, tracked
from trimtab.training.engine import make_engine
from trimtab.training.sft import clone_behaviour


def run(context: Context) -> None:
    settings, workspace = context.settings, context.workspace
    require_passed(workspace.validation("demos"), workspace.demos)
    demos, policy = read_episodes(workspace.demos), load_start(context)
    rows = [policy.codec.row(turn) for turn in turns_of(demos) if turn.train]
    with tracked(context) as (mlflow_run, checkpoints), ExitStack() as cleanup:
        if rows:
            reporter = RunReporter(mlflow_run, context) if mlflow_run else SILENT
            reporter.episodes("demonstrations", demos)
            scorer = make_trainable(context, policy, settings.sft.lora).scorer
            engine = make_engine(scorer, settings.sft, settings.compute)
            cleanup.callback(engine.close)
            clone_behaviour(engine, rows, settings.sft, settings.seed, checkpoints, reporter)
        export(policy, workspace.model("sft"), finish=make_card(context).write)
