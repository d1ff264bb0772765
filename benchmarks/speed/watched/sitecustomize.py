"""Gives each process of `trimtab` a thread that notes how long it spends on the work itself.

That is the time in the library's core, less any import and any call into MLflow. It goes to the
file at WORK_LOG, by stage.
"""

import atexit
import json
import os
import re
import sys
import threading
import time
from collections import Counter
from traceback import walk_stack

_WORK = re.compile("/trimtab/(algorithms|chat|envs|evaluation|inference|models|rollout|training)/")
_OTHER = {
    "imports": re.compile("<frozen importlib"),
    "mlflow": re.compile("/mlflow/|/trimtab/(tracking|registry)/"),
    "great_expectations": re.compile("/great_expectations/"),
}
spent = Counter[str]()


def watch(thread: int) -> None:
    before = time.perf_counter()
    while True:
        time.sleep(0.05)
        stack = walk_stack(sys._current_frames()[thread])
        files = " ".join(frame.f_code.co_filename for frame, _ in stack)
        kinds = (name for name, mark in (_OTHER | {"work": _WORK}).items() if mark.search(files))
        spent[next(kinds, "other")] += (now := time.perf_counter()) - before
        before = now


def start() -> None:
    threading.Thread(target=watch, args=[threading.get_ident()], daemon=True).start()


def report() -> None:
    with open(os.environ["WORK_LOG"], "a") as log:  # noqa: PTH123
        print(json.dumps({"command": os.environ.get("DVC_STAGE", "run"), **spent}), file=log)


if any(word.endswith("/bin/trimtab") for word in sys.orig_argv):
    start()
    atexit.register(report)
