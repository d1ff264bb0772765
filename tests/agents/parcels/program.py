"""Sends a parcel in two calls: one chooses the van for its goods, and one the door for its town."""

import json
import os
import sys
from http.client import HTTPConnection

RIGHT = {"fish": "A", "books": "B", "north": "B", "south": "A"}


def conversation(task, ask):
    messages = []
    for question in (f"Van for {task['goods']}?", f"Door for {task['town']}?"):
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": ask(messages)})
    return messages


def answers(task, ask):
    return "".join(message["content"] for message in conversation(task, ask)[1::2])


def check(task, result):
    return result == RIGHT[task["goods"]] + RIGHT[task["town"]]


def post(messages):
    server = HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
    key = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    server.request("POST", "/v1/chat/completions", json.dumps({"messages": messages}), key)
    return json.load(server.getresponse())["choices"][0]["message"]["content"]


if __name__ == "__main__":
    print(answers(json.load(sys.stdin), post))
