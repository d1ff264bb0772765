"""`trimtab play`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

from trimtab.datasets.tasks import split_tasks
from trimtab.episodes import Split, StopReason, Task
from trimtab.errors import SettingsError
from trimtab.policy.formats import ReplyFormat
from trimtab.rollout.actor import Cue, Reply
from trimtab.rollout.loop import Rollouts
from trimtab.settings import load_settings
from trimtab.stages.context import Context
from trimtab.transcripts import outcome, transcript
from trimtab.workspace import Workspace


@dataclass(frozen=True)
class _Keyboard:
    """Shows what the model would be shown, and wraps what is typed in the reply format."""

    format: ReplyFormat

    def __call__(self, cues: Sequence[Cue]) -> list[Reply | StopReason]:
        (cue,) = cues
        print(f"\n{cue.messages[-1]['content']}")
        try:
            typed = input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            typed = "quit"
        return [StopReason.DONE if typed == "quit" else Reply(self.format.write(typed))]


def main(model: str | None, split: Split | None, task: int) -> None:
    workspace = Workspace.current()
    context = Context("evaluate", workspace, load_settings(workspace.params))
    chosen = _choose_task(context, split, task)
    if model:
        _watch(context, model, chosen)
        return
    settings = context.settings
    rollouts = Rollouts(context.make_env, settings.prompt, settings.rollout)
    print(f"{rollouts.prompts.rules}\nType only the action, or quit.")
    episode = rollouts.play_one(_Keyboard(rollouts.prompts.format), chosen, settings.seed)
    print(f"\nYou {outcome(episode)}.")


def _watch(context: Context, model: str, task: Task) -> None:
    from trimtab.rollout.local import local_actor
    from trimtab.stages.models import load_model, make_rollouts

    policy = load_model(context, model)
    rollouts = make_rollouts(context, policy.prompt)
    actor = local_actor(policy, rollouts.limits, context.settings.evaluate.temperature)
    print(transcript(rollouts.play_one(actor, task, context.settings.seed)))


def _choose_task(context: Context, split: Split | None, place: int) -> Task:
    # Drawn afresh: the lists on disk may be absent or out of date.
    env = context.make_env()
    tasks = split_tasks(env, context.settings.tasks)[split] if split else env.tasks()
    if place < 0 or (task := next(islice(tasks, place, None), None)) is None:
        raise SettingsError(f"There is no task {place}.")
    return task
