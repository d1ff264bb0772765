"""A starter agent that routes support tickets. Replace it with your own.

It knows nothing of Trimtab. Its client reads OPENAI_BASE_URL and OPENAI_API_KEY, which lead to the
model in training.
"""

from typing import Any

from openai import OpenAI

TEAMS = ("billing", "shipping", "account")
QUESTION = "Which team should handle this: billing, shipping or account? Answer with one word."

client = OpenAI()


def run(task: dict[str, Any]) -> str | None:
    """Runs the agent on one line of tasks.jsonl. It may be async, and may return anything."""
    prompt = f"A customer writes: {task['ticket']}\n{QUESTION}"
    messages: list[Any] = [{"role": "user", "content": prompt}]
    for _ in range(2):
        answer = client.chat.completions.create(model="any", messages=messages, max_tokens=8)
        reply = answer.choices[0].message.content or ""
        if len(named := [team for team in TEAMS if team in reply.lower()]) == 1:
            return named[0]
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": QUESTION}]
    return None


def check(task: dict[str, str], result: str | None) -> bool:
    """Judges what `run` returned. It may also return a number, or named numbers with `success`."""
    return result == task["team"]
