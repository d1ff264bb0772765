"""Stops the pipeline before RL if the warm start gives it nothing to work with."""

from trimtab.datasets.rollout_suite import check_rollouts
from trimtab.datasets.verdicts import deliver_verdict
from trimtab.hashing import derive_seed
from trimtab.stages.context import Context
from trimtab.stages.models import load_model
from trimtab.stages.playing import make_rollouts
from trimtab.stages.sampling import Sampling


def run(context: Context) -> None:
    settings, workspace = context.settings, context.workspace
    thresholds = settings.validate_rollouts
    # Errors are for the suite to judge, so that they show in its report.
    limits = settings.rollout.model_copy(update={"max_error_share": 1.0})
    # The last tasks, since the first were cloned.
    tasks = context.tasks("train")[-thresholds.groups :]
    with Sampling(context) as sampling:
        actor = sampling.actor(load_model(context, workspace.model("sft")), limits.temperature)
        groups = make_rollouts(context, limits=limits).play(
            actor, tasks, thresholds.group_size, derive_seed(settings.seed, "validate_rollouts")
        )
    folder = workspace.validation("rollouts")
    findings = check_rollouts(groups, thresholds, folder, settings.tracking.episode_text)
    deliver_verdict(folder, workspace.model("sft"), findings)
    context.reporter.message(f"The warm start's rollouts met all {len(findings)} expectations.")
