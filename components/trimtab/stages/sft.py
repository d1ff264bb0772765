"""Clones the demonstrations. With none, the base model passes through as the warm start."""

from contextlib import closing

from trimtab.datasets.storage import read_episodes
from trimtab.datasets.verdicts import require_passed
from trimtab.episodes import turns_of
from trimtab.files import atomically
from trimtab.stages.context import Context
from trimtab.stages.models import load_base, make_card
from trimtab.stages.tracked import RunReporter, tracked
from trimtab.training.engine import make_engine
from trimtab.training.sft import clone_behaviour


def run(context: Context) -> None:
    settings, workspace = context.settings, context.workspace
    require_passed(workspace.validation("demos"), workspace.demos)
    demos, policy = read_episodes(workspace.demos), load_base(context)
    rows = [policy.codec.row(turn) for turn in turns_of(demos) if turn.train]
    with tracked(context) as (mlflow_run, checkpoints):
        if rows:
            reporter = RunReporter(mlflow_run, context.reporter)
            reporter.episodes("demonstrations", demos)
            with closing(make_engine(policy.scorer, settings.sft)) as engine:
                clone_behaviour(engine, rows, settings.sft, settings.seed, checkpoints, reporter)
        with atomically(workspace.model("sft")) as draft:
            policy.save(draft)
            make_card(context).write(draft)
