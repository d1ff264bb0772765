"""Writes tasks.jsonl from GeoQuery's official splits, and logs.jsonl for the warm start.

The logs stand in for those of a production model. They answer 40 training questions with their
reference queries.
"""

import json
import os
import random
import re
from contextlib import suppress
from pathlib import Path

from database import DATA, QueryError, query

os.environ.setdefault("OPENAI_API_KEY", "unused")  # Importing the agent makes its client.
from agent import INSTRUCTIONS

FILES = {"test": "test", "validation": "dev", "train": "train"}
LOGGED_TASKS = 40


def rows_of(sql: str) -> set[tuple]:
    with suppress(QueryError):
        return set(query(sql))
    return set()


def write(name: str, records: list[dict]) -> None:
    Path(name).write_text("".join(f"{json.dumps(each)}\n" for each in records), encoding="utf-8")
    print(f"Wrote {len(records)} records to {name}.")


tasks, left_out = {}, 0
for split, name in FILES.items():  # A question that is in two files stays held out.
    for line in (DATA / f"geography.uw.{name}.txt").read_text(encoding="utf-8").splitlines():
        question, _, sql = (part.strip("; ") for part in line.partition("|||"))
        if question.lower() in tasks or not (rows := rows_of(sql)):
            left_out += 1
            continue
        shorter = re.sub(r"\b[a-z_]+\.(?=[a-z_])", "", sql)  # Without the tables' prefixes.
        sql = shorter if rows_of(shorter) == rows else sql
        tasks[question.lower()] = {"question": question, "sql": sql, "split": split}
print(f"Left out {left_out} questions that repeat another, or whose reference gives no rows.")
write("tasks.jsonl", list(tasks.values()))

training = [task for task in tasks.values() if task["split"] == "train"]
chats = [
    [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": task["question"]},
        {"role": "assistant", "content": task["sql"]},
    ]
    for task in random.Random(0).sample(training, LOGGED_TASKS)
]
write("logs.jsonl", [{"messages": chat} for chat in chats])
