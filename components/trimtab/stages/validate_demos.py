"""Stops the pipeline before SFT if the demonstrations fail their checks."""

from trimtab.chat.formats import FORMATS
from trimtab.datasets.storage import read_table
from trimtab.datasets.validation import DemoSuite
from trimtab.datasets.verdicts import write_verdict
from trimtab.rollout.settings import CollectSettings
from trimtab.stages.context import Context


def run(context: Context) -> None:
    settings, workspace = context.settings, context.workspace
    has_no_new_logs = settings.is_continual and not read_table(workspace.demos).num_rows
    suite = DemoSuite(
        thresholds=settings.validate_demos,
        collect=CollectSettings(source="none") if has_no_new_logs else settings.cloning,
        limits=settings.rollout,
        format=FORMATS[settings.prompt.format](settings.prompt),
        held_out={task.id for task in context.tasks("validation") + context.tasks("test")},
    )
    folder = workspace.validation("demos")
    findings = suite.check(workspace.demos, folder, settings.tracking.episode_text)
    write_verdict(folder, workspace.demos, findings)
    context.callback.on_message(f"The demonstrations met all {len(findings)} expectations.")
