"""Stops the pipeline before RL if the warm start's rollouts would give no learning signal."""

from trimtab.datasets.validation import INVALID_REPLIES, check_rollouts
from trimtab.datasets.verdicts import write_verdict
from trimtab.episodes import count_invalid_reasons
from trimtab.stages.context import Context
from trimtab.utils.hashing import derive_seed


def run(context: Context) -> None:
    settings, workspace = context.settings, context.workspace
    # Cloned logs are worth keeping even if RL can add nothing to them.
    lenient = {"min_contrast": 0.0} if settings.is_continual else {}
    thresholds = {
        name: part.validate_rollouts.model_copy(update=lenient)
        for name, part in settings.parts.items()
    }
    # Errors must not stop the rollouts, so that the validation's report shows them.
    limits = settings.rollout.model_copy(update={"max_error_share": 1.0})
    actor = context.build.actor(context.build.policy(workspace.model("sft")), limits.temperature)
    source, train = context.build.episode_source(limits=limits), context.tasks("train")
    seed, groups = derive_seed(settings.seed, "validate_rollouts"), []
    for name, own in thresholds.items():
        # It takes the last tasks, since SFT trained on the first.
        tasks = [task for task in train if task.part == name][-own.groups :]
        groups += source.rollout(actor, tasks, own.group_size, seed)
    folder = workspace.validation("rollouts")
    findings = check_rollouts(groups, thresholds, folder, settings.tracking.episode_text)
    if reasons := count_invalid_reasons(groups):
        listed = (folder / INVALID_REPLIES).relative_to(workspace.root)
        context.callback.on_message(f"Some replies were invalid. {reasons} They are in {listed}.")
    write_verdict(folder, workspace.model("sft"), findings)
    context.callback.on_message(f"The warm start's rollouts met all {len(findings)} expectations.")
