"""Continual learning: finds the tasks and logs that are new to the warm start.

Each trained model lists what it and its ancestors were trained on. With `continual.enabled`, the
`tasks` and `collect` stages choose their data against that list. `--from-champion` first makes the
same choice without writing anything, to see whether a run is worth starting.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

from trimtab.algorithms.filters import is_flat
from trimtab.datasets.demonstrations import Demonstrations, LogCollector
from trimtab.datasets.importers import Rejection
from trimtab.datasets.replay import Mix, hash_demo, hash_task, mix_with_earlier
from trimtab.datasets.storage import read_episodes
from trimtab.datasets.tasks import alternate_parts, load_tasks, split_tasks
from trimtab.envs.contract import temporary_env
from trimtab.episodes import SPLITS, Episode, Split, Task
from trimtab.errors import naming_part
from trimtab.models.card import TrainedOn
from trimtab.registry.sources import locate_model
from trimtab.stages.context import Context
from trimtab.utils.hashing import derive_seed

_MAX_CONTRAST_SAMPLES = 8


def warm_starts_data(context: Context) -> TrainedOn:
    """Returns what `model.warm_start` was trained on, as far as it records that."""
    name = context.settings.model.warm_start
    folder = locate_model(name, context.workspace.state) if name else None
    return TrainedOn.read(folder) if isinstance(folder, Path) else TrainedOn()


def choose_tasks(context: Context) -> tuple[dict[Split, list[Task]], Mix[Task]]:
    """Returns the three task lists, and the mix that the training list consists of."""
    lists: dict[Split, list[Task]] = {split: [] for split in SPLITS}
    mixes, trained_on = [], warm_starts_data(context).tasks
    for name, part in context.build.parts.items():
        settings, start = part.settings.tasks, part.settings.tasks.draw
        with naming_part(name), temporary_env(part.make_env) as env:
            is_finite = bool(env.settings.task_files()) or isinstance(load_tasks(env), Sequence)
            count = sys.maxsize if is_finite else (start + 1) * settings.train
            everything = settings.model_copy(update={"train": count, "draw": 0})
            alone = split_tasks(env, everything, context.callback)
        own = {split: [task.in_part(name) for task in tasks] for split, tasks in alone.items()}
        replay, skipped = context.settings.continual.replay, start * settings.train
        mix = mix_with_earlier(own["train"], hash_task, trained_on, replay, settings.train, skipped)
        mixes.append(mix)
        for split in SPLITS:
            lists[split] += mix.items if split == "train" else own[split]
    return lists, Mix.join(mixes)


def read_logs(context: Context, part: str) -> tuple[Demonstrations, list[Rejection]]:
    """Reads a part's `collect.logs`. In continual learning, a night without one is no error."""
    build = context.build.parts[part]
    settings, source = build.settings, build.episode_source()
    assert settings.collect.logs
    tokenizer = context.build.initial_chat_tokenizer()
    if part:
        tokenizer = tokenizer.for_prompt(settings.prompt)
    collector = LogCollector(
        settings.collect, source.limits, source.prompts, tokenizer, context.callback
    )
    path = settings.collect.logs.expanduser()
    found, rejections = collector.collect(path, may_be_empty=settings.is_continual)
    return found.in_part(part), rejections


def choose_logs(context: Context, part: str, logs: Sequence[Episode]) -> tuple[Mix[Episode], str]:
    """Returns a part's logs to clone, if enough are new, and a phrase that describes them."""
    settings, trained_on = context.settings.parts[part], warm_starts_data(context).demos
    mix = mix_with_earlier(logs, hash_demo, trained_on, settings.continual.replay)
    if mix.new and len(mix.items) >= settings.validate_demos.min_episodes:
        return mix, mix.describe("logs")
    waiting = f"no logs until the {len(mix.new)} new ones grow to validate_demos.min_episodes"
    return Mix([], []), waiting if mix.new else "no new logs"


def look_for_new_data(context: Context, last_version: str | None) -> tuple[bool, str]:
    """Returns whether a run has anything to learn, and a sentence on what or why not.

    Args:
        context: Has the settings of the run, which continues from its warm start.
        last_version: The version that the workspace holds, if it began from that warm start too.
    """
    tasks = choose_tasks(context)[1]
    found = tasks.describe("tasks") if tasks.new else "no new tasks"
    logs: Mix[Episode] = Mix([], [])
    for name, part in context.settings.parts.items():
        if not part.cloning.logs:
            continue
        with naming_part(name):
            read = read_logs(context, name)[0]
        own, described = choose_logs(context, name, read.kept)
        logs = Mix.join([logs, own])
        rejected = ", ".join(f"{count} {why}" for why, count in read.rejected.most_common())
        found += f"; {name and f'{name}: '}{described}"
        found += f" (rejected: {rejected})" if rejected else ""
    if not (tasks.new or logs.new):
        return False, f"There are {found}."
    if last_version and _was_tried(context, tasks, logs):
        return False, f"The last run had the same data ({found}), and gave version {last_version}."
    if not logs.new and (flat := _count_flat_tasks(context, tasks.new)):
        return False, f"There are {found}. But {flat}, so RL has no signal."
    trained_on = warm_starts_data(context)
    if not trained_on.tasks:
        return True, f"It has no record of its training data, so there are {found}."
    is_replaced = not tasks.earlier or (logs.new and trained_on.demos and not logs.earlier)
    if is_replaced and context.settings.continual.replay:
        return True, f"There are {found}. Keep the earlier ones in your files, against forgetting."
    return True, f"There are {found}."


def _was_tried(context: Context, tasks: Mix[Task], logs: Mix[Episode]) -> bool:
    listed = set(map(hash_task, context.tasks("train")))
    cloned = set(map(hash_demo, read_episodes(context.workspace.demos)))
    return set(map(hash_task, tasks.new)) <= listed and cloned == set(map(hash_demo, logs.items))


def _count_flat_tasks(context: Context, tasks: list[Task]) -> str | None:
    """Describes the warm start's rollouts if too few groups have returns that differ.

    One small sample can be flat by chance, so it takes several before it says so.
    """
    settings, thresholds = context.settings, context.settings.validate_rollouts
    build = context.build
    actor = build.actor(build.initial_policy(), settings.rollout.temperature)
    source, seed = build.episode_source(), derive_seed(settings.seed, "continual")
    groups = []
    tasks = alternate_parts(tasks)
    for start in range(0, len(tasks), thresholds.groups)[:_MAX_CONTRAST_SAMPLES]:
        sample = tasks[start : start + thresholds.groups]
        groups += source.rollout(actor, sample, thresholds.group_size, seed)
        flat = [group for group in groups if is_flat(group)]
        if len(groups) - len(flat) >= thresholds.min_contrast * len(groups):
            return None
    won = sum(any(episode.success for episode in group.episodes) for group in flat)
    return f"of {len(groups)} that it played, it always won {won} and always lost {len(flat) - won}"
