"""Runs five ticks of `trimtab schedule --from-champion` on `tiny`, while tasks and logs arrive.

    python benchmarks/nightly.py FOLDER [SEED]

It prints what each tick said, and compares the last champion with the first on tasks that no
stage and no gate has seen. A stage of the workspace's own joins each night's files.
"""

import json
import os
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path

from trimtab.build import Builder
from trimtab.datasets.tasks import split_tasks
from trimtab.episodes import Task, episodes_of, turns_of
from trimtab.recipes import recipe_text
from trimtab.rollout.actors import ExpertActor
from trimtab.settings import check_settings, parse_yaml
from trimtab.utils.files import write_text

# Before each tick: the tasks that arrive, and the other tasks whose expert solutions are logged.
ARRIVALS = ((128, 400), (0, 0), (128, 400), (0, 0), (128, 600))
VALIDATION_TASKS, TEST_TASKS, FRESH_TASKS = 128, 1024, 512
CRON = "*/3 * * * *"
CHANGES = (
    "env.tasks={train: train.jsonl, validation: validation.jsonl, test: test.jsonl}",
    "collect={source: logs, logs: logs.jsonl}",
    "tasks={train: 8192, validation: 128, test: 128}",
    "rl.iterations=6",
    "rl.engine=torch",
    "sft.engine=torch",
)
EXPORT_STAGE = """
  export:
    cmd: cat inbox/*/tasks > train.jsonl && cat inbox/*/logs > logs.jsonl
    always_changed: true
    outs: [train.jsonl, logs.jsonl]
"""
ENDED_TICKS = """select state_name, (select message from flow_run_state where id = state_id)
from flow_run where state_type in ('COMPLETED', 'FAILED', 'CRASHED') and state_name != 'Skipped'
order by end_time"""


def main(folder: Path, seed: int) -> None:
    options = [f"--set={change}" for change in (*CHANGES, f"seed={seed}")]
    subprocess.run(["trimtab", "init", folder, "--recipe=tiny", *options], check=True)
    os.chdir(folder)
    with Path("dvc.yaml").open("a") as graph:
        graph.write(EXPORT_STAGE)
    build = Builder(
        check_settings(parse_yaml(recipe_text("tiny"), "tiny"), "tiny"), Path(".trimtab").absolute()
    )
    sizes = {
        "train": sum(map(sum, ARRIVALS)),
        "validation": VALIDATION_TASKS,
        "test": TEST_TASKS + FRESH_TASKS,
        "test_share": 0.4,  # So that fewer rooms have to be generated.
    }
    lists = split_tasks(build.make_env(), build.settings.tasks.model_copy(update=sizes))
    write_records("validation.jsonl", [task.data for task in lists["validation"]])
    write_records("test.jsonl", [task.data for task in lists["test"][:TEST_TASKS]])
    supply = iter(lists["train"])
    for night in range(len(ARRIVALS)):
        write_night(build, supply, night)
    run_schedule()

    name, fresh = build.settings.registry.name, lists["test"][TEST_TASKS:]
    first, last = (
        build.evaluate(build.policy(f"models:/{name}{version}"), fresh, version)
        for version in ("/1", "@champion")
    )
    for label, results in (("first", first), ("last", last)):
        print(
            label, "champion: {success:.1%} ({low:.1%} to {high:.1%})".format(**results.summary())
        )
    print("gain: {difference:+.1%} ({low:+.1%} to {high:+.1%})".format(**last.gain_over(first)))


def run_schedule() -> None:
    deliver(0)
    command = ["trimtab", "schedule", "--cron", CRON, "--from-champion"]
    with Path("../schedule.log").open("w") as log:
        schedule = subprocess.Popen(command, stdout=log, stderr=log)
    try:
        for night in range(1, len(ARRIVALS) + 1):
            while len(ticks := ended_ticks()) < night:
                if schedule.poll() is not None:
                    sys.exit("The schedule has ended. See schedule.log.")
                time.sleep(1)
            print(f"Tick {night}: {': '.join(ticks[night - 1])}", flush=True)
            if night < len(ARRIVALS):
                deliver(night)
    finally:
        schedule.terminate()
        schedule.wait()


def deliver(night: int) -> None:
    """Moves a night's files into the inbox in one step, since the next tick may start at once."""
    os.renames(f"later/{night}", f"inbox/{night}")


def write_night(build: Builder, supply: Iterator[Task], night: int) -> None:
    """Writes a night's tasks and logs. Without history in the prompt, each turn is one log."""
    tasks, solved = (list(islice(supply, count)) for count in ARRIVALS[night])
    tokenizer = build.base_policy().chat_tokenizer
    expert = ExpertActor(tokenizer, build.prompts.format, build.settings.rollout)
    turns = turns_of(episodes_of(build.episode_source().rollout(expert, solved, 1, 0)))
    logs = [[*turn.messages, {"role": "assistant", "content": turn.reply}] for turn in turns]
    write_records(f"later/{night}/logs", [{"messages": messages} for messages in logs])
    write_records(f"later/{night}/tasks", [task.data for task in tasks])


def write_records(path: str, records: Sequence[object]) -> None:
    write_text(Path(path), "".join(f"{json.dumps(record)}\n" for record in records))


def ended_ticks() -> list[tuple[str, str]]:
    """Returns the state and message of each tick that has ended, from the embedded Prefect."""
    try:
        with closing(sqlite3.connect("file:.trimtab/prefect/prefect.db?mode=ro", uri=True)) as db:
            return db.execute(ENDED_TICKS).fetchall()
    except sqlite3.OperationalError:  # The server has not made its tables yet.
        return []


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 0)
