"""One task of three turns, written both as an `Environment` and as an agent."""

from functools import cache
from typing import Any

from openai import OpenAI

from trimtab import Environment, Observation, Step, Task

SYSTEM = "You are a travel guide. Answer every question in a few full sentences."
QUESTIONS = ("What should I see in {}?", "What do people eat in {}?", "When should I visit {}?")


class Interview(Environment):
    instructions = SYSTEM
    reply_format = "tools"

    def reset(self, task: Task, seed: int) -> Observation:
        self._questions = [question.format(task.data["city"]) for question in QUESTIONS]
        return Observation(self._questions.pop(0))

    def step(self, action: str) -> Step:
        if not self._questions:
            return Step(Observation(""), 1.0, done=True, success=True)
        return Step(Observation(self._questions.pop(0)))


_client = cache(OpenAI)  # The environment's workers have no key to make one with.


def run(task: dict[str, str]) -> bool:
    messages: list[Any] = [{"role": "system", "content": SYSTEM}]
    for question in QUESTIONS:
        messages.append({"role": "user", "content": question.format(task["city"])})
        answer = _client().chat.completions.create(model="any", messages=messages)
        messages.append({"role": "assistant", "content": answer.choices[0].message.content})
    return True
