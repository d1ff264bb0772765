"""Stops the pipeline before SFT if the demonstrations are not fit to clone."""

from trimtab.datasets.demo_suite import DemoSuite
from trimtab.datasets.verdicts import deliver_verdict
from trimtab.policy.formats import FORMATS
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
    deliver_verdict(folder, workspace.demos, findings)
    context.reporter.message(f"The demonstrations met all {len(findings)} expectations.")
