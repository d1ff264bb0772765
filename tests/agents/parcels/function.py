"""The agent of program.py as a function, with OpenAI's client."""

from openai import OpenAI
from program import answers

client = OpenAI()


def ask(messages):
    return client.chat.completions.create(model="any", messages=messages).choices[0].message.content


def run(task):
    return answers(task, ask)
