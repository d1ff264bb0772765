"""Agents that use the API's features, or misbehave. The task's `do` field chooses one."""

import asyncio
import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai

CLIENT = openai.OpenAI()


def user(text):
    return {"role": "user", "content": text}


def create(*messages, client=CLIENT, model="any", **options):
    return client.chat.completions.create(model=model, messages=list(messages), **options)


def ask(text="Hi", **options):
    return create(user(text), **options).choices[0].message.content


def once(_):
    return ask(temperature=0) is not None


def asks_for_a_label(_):
    return ask(max_tokens=1) is not None and ask() is not None


def compacts(_):
    try:
        ask("word " * 400)
    except openai.BadRequestError as error:
        return error.code == "context_length_exceeded" and ask("Summary") is not None


def overflows(_):
    ask(), ask("word " * 400)


def in_parallel(task):
    ask("Plan")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(ask, task["order"]))
    return ask("Merge") is not None


def best_of_three(_):
    choices = create(user("Hi"), n=3).choices
    create(user("Hi"), choices[1].message, user("Go on"))
    return len({each.message.content for each in choices}) == 3


def repeats(_):
    return ask() != ask()


def retries(_):
    return ask(client=CLIENT.with_options(timeout=0.3, max_retries=8)) is not None


def gives_up(_):
    try:
        ask("Slow", client=CLIENT.with_options(timeout=0.1, max_retries=0))
    except openai.APITimeoutError:
        return ask() is not None


def asks_a_judge(_):
    return ask(ask("Rate this", model="judge-1")) is not None


def returns(task):
    ask()
    return task["value"]


def crashes(_):
    return int(ask())


def exits(_):
    raise SystemExit(ask())


def dies(_):
    ask()
    os._exit(3)


def crashes_at_once(_):
    raise KeyError("question")


def hangs(_):
    ask()
    time.sleep(600)


def never_stops(_):
    while True:
        ask()


def ignores_errors(_):
    while True:
        try:
            ask()
        except openai.APIError:
            time.sleep(0.05)


def makes_no_call(_):
    return True


def searches_the_web(_):
    CLIENT.responses.create(model="any", input="Hi", tools=[{"type": "web_search"}])


def leaks_a_process(task):
    script = f"setsid sleep 600 & echo $! > {task['file']}"
    return subprocess.call(["sh", "-c", script]) == 0 and ask() is not None


def _call_later(task):
    time.sleep(0.5)
    ask("Late")
    Path(task["file"]).touch()


def leaks_a_thread(task):
    threading.Thread(target=_call_later, args=[task], daemon=True).start()
    return ask() is not None


async def leaks_an_asyncio_task(_):
    leaks_an_asyncio_task.kept = asyncio.create_task(asyncio.sleep(600))
    return ask() is not None


def shows_its_key(task):
    Path(task["file"]).write_text(f"{CLIENT.base_url} {CLIENT.api_key}")
    return ask() is not None


def run(task):
    return globals()[task["do"]](task)
