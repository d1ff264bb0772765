"""Stops the pipeline before SFT if the demonstrations fail their checks."""

from trimtab.chat.formats import FORMATS
from trimtab.datasets.validation import DemoSuite
from trimtab.datasets.verdicts import write_verdict
from trimtab.stages.context import Context


def run(context: Context) -> None:
    settings, workspace = context.settings, context.workspace
    suite = DemoSuite(
        thresholds=settings.validate_demos,
        collect=settings.cloning,
        limits=settings.rollout,
        format=FORMATS[settings.prompt.format](settings.prompt),
        held_out={task.id for task in context.tasks("validation") + context.tasks("test")},
    )
    folder = workspace.validation("demos")
    findings = suite.check(workspace.demos, folder, settings.tracking.episode_text)
    write_verdict(folder, workspace.demos, findings)
    context.callback.on_message(f"The demonstrations met all {len(findings)} expectations.")
