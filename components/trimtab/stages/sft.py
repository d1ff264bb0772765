"""Fine-tunes on the demonstrations. With none, it exports the starting model unchanged."""

from contextlib import ExitStack
from pathlib import Path

from trimtab.callbacks import CallbackList
from trimtab.datasets.demonstrations import training_rows
from trimtab.datasets.replay import hash_demo
from trimtab.datasets.storage import read_episodes
from trimtab.datasets.verdicts import require_passed
from trimtab.episodes import part_of
from trimtab.errors import naming_part
from trimtab.models.weights import export
from trimtab.stages.context import Context
from trimtab.stages.continual import warm_starts_data
from trimtab.training.engines.base import make_engine
from trimtab.training.sft import train_sft


def run(context: Context) -> None:
    settings, workspace = context.settings, context.workspace
    require_passed(workspace.validation("demos"), workspace.demos)
    demos = read_episodes(workspace.demos)
    with context.training_run("sft") as (tracker, checkpoints), ExitStack() as cleanup:
        build = context.build.resuming(checkpoints.folder)
        policy = build.initial_policy()
        parts = build.parts_for(policy)
        rows = [] if parts else training_rows(demos, policy.chat_tokenizer, context.callback)
        for name, part in parts.items():
            own = [episode for episode in demos if part_of(episode.task_id) == name]
            with naming_part(name):
                rows += training_rows(own, part.chat_tokenizer, context.callback)
        if rows:
            callback = CallbackList(tracker, context.callback)
            callback.on_episodes("demonstrations", demos)
            model = build.with_lora(policy, settings.sft.lora).logprob_model
            engine = make_engine(model, settings.sft, settings.compute)
            cleanup.callback(engine.close)
            train_sft(engine, rows, settings.sft, settings.seed, checkpoints, callback)
        trained_on = warm_starts_data(context).plus(demos=map(hash_demo, demos))

        def describe(folder: Path) -> None:
            context.model_card().write(folder)
            trained_on.write(folder)

        export(policy, workspace.model("sft"), finish=describe)
