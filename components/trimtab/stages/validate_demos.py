"""Stops the pipeline before SFT if the demonstrations fail their checks."""

from trimtab.chat.formats import FORMATS
from trimtab.datasets.storage import read_table
from trimtab.datasets.validation import DemoSuite, check_demos
from trimtab.datasets.verdicts import write_verdict
from trimtab.episodes import part_of
from trimtab.rollout.settings import CollectSettings
from trimtab.stages.context import Context


def run(context: Context) -> None:
    settings, workspace = context.settings, context.workspace
    held_out = {task.id for task in context.tasks("validation") + context.tasks("test")}
    without_new_logs = set[str]()
    if settings.is_continual:
        ids = read_table(workspace.demos)["task_id"].to_pylist()
        without_new_logs = settings.parts.keys() - {
            part_of(id) if settings.is_mixture else "" for id in ids
        }
    suites = {
        name: DemoSuite(
            thresholds=part.validate_demos,
            collect=CollectSettings(source="none") if name in without_new_logs else part.cloning,
            limits=part.rollout,
            format=FORMATS[part.prompt.format](part.prompt),
            held_out=held_out,
        )
        for name, part in settings.parts.items()
    }
    folder = workspace.validation("demos")
    findings = check_demos(suites, workspace.demos, folder, settings.tracking.episode_text)
    write_verdict(folder, workspace.demos, findings)
    context.callback.on_message(f"The demonstrations met all {len(findings)} expectations.")
