"""An environment that fails as its task tells it to. Workers load it by its path."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from trimtab import Environment, Observation, Step

LEAKED = []


class Faulty(Environment):
    instructions = "Go on."

    def reset(self, task, seed):
        self.task, self.steps = task.data, 0
        self.misbehave("reset")
        return Observation(f"{self.task.get('name')} 0")

    def step(self, action):
        self.steps += 1
        self.misbehave("step")
        done = self.steps == 3
        return Step(Observation(f"{self.task.get('name')} {self.steps}"), len(LEAKED), done, done)

    def close(self):
        if hasattr(self, "task"):
            self.misbehave("close")

    def misbehave(self, moment):
        if self.task.get("in", "step") == moment and (fault := self.task.get("fault")):
            getattr(self, fault)()

    def raises(self):
        raise RuntimeError("it broke")

    def hangs(self):
        child = subprocess.Popen(["sleep", "600"])
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if path := self.task.get("pids"):
            Path(path).write_text(f"{os.getppid()} {os.getpid()} {child.pid}\n")
        while True:
            time.sleep(1)

    def exits(self):
        sys.exit(3)

    def dies(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def swells(self):
        for _ in range(40):
            LEAKED.append(b"x" * (10 << 20))

    def leaks(self):
        LEAKED.append((b"x" * (5 << 20), open(__file__)))  # noqa: PTH123, SIM115

    def waits(self):
        while not Path(self.task["until"]).exists():
            time.sleep(0.01)
