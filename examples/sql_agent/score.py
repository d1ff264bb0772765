"""Runs the agent on the test questions, against whichever server OPENAI_BASE_URL names."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from agent import check, run

tasks = map(json.loads, Path("tasks.jsonl").read_text(encoding="utf-8").splitlines())
tests = [task for task in tasks if task["split"] == "test"]
with ThreadPoolExecutor(64) as pool:
    won = sum(pool.map(lambda task: check(task, run(task)), tests))
print(f"Won {won} of {len(tests)} ({won / len(tests):.1%}).")
