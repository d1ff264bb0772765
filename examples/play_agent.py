"""Runs the trained model on ten test tasks. Run this in a workspace, after `trimtab run`."""

import json
from pathlib import Path

from trimtab import Agent, Task

agent = Agent.load("models/rl")
lines = Path("data/tasks/test.jsonl").read_text(encoding="utf-8").splitlines()
tasks = [Task(record["id"], record["data"]) for record in map(json.loads, lines[:10])]
episodes = [agent.play(task) for task in tasks]

for turn in episodes[0].turns:
    print(turn.observation, turn.reply, sep="\n", end="\n\n")
print(f"Won {sum(episode.success for episode in episodes)} of {len(episodes)}.")
