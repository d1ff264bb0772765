"""`trimtab play`."""

import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count, islice
from pathlib import Path

from trimtab.chat.formats import ReplyFormat
from trimtab.datasets.tasks import load_tasks, split_tasks
from trimtab.episodes import Split, StopReason, Task
from trimtab.errors import SettingsError
from trimtab.images import Image, pieces_of
from trimtab.rollout.source import Actor, ActorRequest, Reply
from trimtab.settings import load_settings
from trimtab.stages.context import Context
from trimtab.transcripts import outcome, transcript
from trimtab.utils.files import atomic_write
from trimtab.utils.settings import choose_part
from trimtab.workspace import Workspace

_TERMINAL_PIXELS = 48
_HALF_BLOCK = "\x1b[38;2;{0[0]};{0[1]};{0[2]};48;2;{1[0]};{1[1]};{1[2]}m▀"
_HOW_TO_TYPE = {
    "tags": "Type only the action, or quit.",
    "tools": 'Type a reply, a call such as `name {"argument": 1}`, or quit.',
    "code": "Type a reply on one line, with \\n for a line break, or quit.",
}


@dataclass(frozen=True)
class _Keyboard(Actor):
    """Shows what the model would be shown, and wraps what is typed in the reply format."""

    format: ReplyFormat
    is_code: bool
    shows_system: bool
    """Whether to show each conversation's system message and tools, which an agent chooses."""
    folder: Path
    """Where the pictures of the current turn are saved."""

    def __call__(self, requests: Sequence[ActorRequest]) -> list[Reply | StopReason]:
        return list(map(self._reply, requests))

    def _reply(self, request: ActorRequest) -> Reply | StopReason:
        if self.shows_system and all(each["role"] != "assistant" for each in request.messages):
            system = (each["content"] for each in request.messages if each["role"] == "system")
            print("", *system, *(json.dumps(tool["function"]) for tool in request.tools), sep="\n")
        print()
        numbers = count(1)
        for piece in (each for new in request.new_messages for each in pieces_of(new["content"])):
            if isinstance(piece, Image):
                _show_image(piece, self.folder / f"{next(numbers)}.png")
            else:
                print(piece)
        try:
            typed = input("> ").strip()
        except (EOFError, KeyboardInterrupt):
            typed = "quit"
        name, _, arguments = typed.partition(" ")
        if any(name == tool["function"]["name"] for tool in request.tools):
            typed = f'<tool_call>{{"name": "{name}", "arguments": {arguments or "{}"}}}</tool_call>'
        text = self.format.write(typed.replace("\\n", "\n") if self.is_code else typed)
        return StopReason.DONE if typed == "quit" else Reply(text)


def _show_image(image: Image, path: Path) -> None:
    """Saves a picture, and draws it small on a terminal, with two pixels to a character."""
    with atomic_write(path) as draft:
        draft.write_bytes(image.png)
    print(f"{image} is in {path}")
    if not sys.stdout.isatty():
        return
    small = image.to_pil()
    small.thumbnail((_TERMINAL_PIXELS, _TERMINAL_PIXELS))
    for top in range(0, small.height, 2):
        rows = top, min(top + 1, small.height - 1)
        columns = ([small.getpixel((x, y)) for y in rows] for x in range(small.width))
        print(*(_HALF_BLOCK.format(*pair) for pair in columns), "\x1b[0m", sep="")


def main(model: str | None, split: Split | None, task: int, part: str | None = None) -> None:
    workspace = Workspace.current()
    whole = Context("evaluate", workspace, load_settings(workspace.params))
    part = choose_part(whole.settings.parts, part, "--part")
    context = replace(whole, settings=whole.settings.parts[part])
    chosen = _choose_task(context, split, task)
    if model:
        _watch(whole, model, chosen.in_part(part))
        return
    settings = context.settings
    rollouts = context.build.episode_source()
    tools = (json.dumps(tool["function"]) for tool in rollouts.prompts.tools)
    system = rollouts.prompts.rules if settings.prompt.system is None else settings.prompt.system
    print(*filter(None, [system, *tools]), _HOW_TO_TYPE[settings.prompt.format], sep="\n")
    keyboard = _Keyboard(
        rollouts.prompts.format,
        settings.prompt.format == "code",
        not system,
        workspace.state / "play",
    )
    episode = rollouts.rollout_one(keyboard, chosen, settings.seed)
    print(f"\nYou {outcome(episode)}.")


def _watch(context: Context, model: str, task: Task) -> None:
    build = replace(context.build, settings=context.settings.with_local_sampler())
    policy = build.policy(model)
    rollouts = build.episode_source(policy)
    actor = build.actor(policy, context.settings.evaluate.temperature)
    print(transcript(rollouts.rollout_one(actor, task, context.settings.seed)))


def _choose_task(context: Context, split: Split | None, index: int) -> Task:
    # The tasks are drawn again, because the lists on disk may be absent or out of date.
    env = context.build.make_env()
    tasks = split_tasks(env, context.settings.tasks)[split] if split else load_tasks(env)
    if index < 0 or (task := next(islice(tasks, index, None), None)) is None:
        raise SettingsError(f"There is no task {index}.")
    return task
