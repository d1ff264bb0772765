"""Starts the processes of a training stage, and ends them all when one fails."""

import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from trimtab.errors import SettingsError, TransientError
from trimtab.settings import Settings
from trimtab.tether import GRACE_SECONDS, Tethered
from trimtab.workspace import Workspace
from trimtab_flows.failures import failure_of_a_rank, forget_failure

SUPERVISED = "TRIMTAB_SUPERVISED"
RENDEZVOUS = "TRIMTAB_RENDEZVOUS"
_TRAINING = ("sft", "rl")


def is_rank(stage: str) -> bool:
    return stage in _TRAINING and {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys()


@dataclass(frozen=True)
class Job:
    stage: str
    processes: int
    launcher: list[str]

    @classmethod
    def of(cls, stage: str, settings: Settings) -> Self | None:
        """None, for a stage that is one process."""
        if stage not in _TRAINING:
            return None
        processes, launcher = getattr(settings, stage).processes, getattr(settings.launch, stage)
        words = shlex.split((launcher or "").replace("{processes}", str(processes)))
        if words:
            places = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
            if not (program := shutil.which(words[0], path=places)):
                raise SettingsError(f"launch.{stage}: there is no program '{words[0]}'.")
            words[0] = program
        return cls(stage, processes, words) if words or processes > 1 else None

    def run(self, workspace: Workspace) -> None:
        forget_failure(workspace)
        command = [*self.launcher, sys.executable, "-Pm", "trimtab_flows", "stage", self.stage]
        with ExitStack() as cleanup:
            meeting = cleanup.enter_context(tempfile.TemporaryDirectory())
            children = []
            for environment in self._environments(meeting):
                children.append(Tethered(command, environment))
                cleanup.callback(children[-1].close)
            has_succeeded = _wait(children)
        if not has_succeeded:
            who = "The launcher or a process" if self.launcher else "A process"
            raise failure_of_a_rank(workspace) or TransientError(
                f"{who} of the {self.stage} stage died, perhaps for want of memory."
            )

    def _environments(self, meeting: str) -> list[dict[str, str]]:
        threads = max(1, len(os.sched_getaffinity(0)) // self.processes)
        common = {"OMP_NUM_THREADS": str(threads), **os.environ, SUPERVISED: "1"}
        if self.launcher:
            return [common]
        # They meet in a file, since PyTorch's TCP rendezvous listens on every interface.
        size = str(self.processes)
        common |= {RENDEZVOUS: f"file://{meeting}/ranks", "WORLD_SIZE": size}
        return [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in map(str, range(int(size)))]


def _wait(children: list[Tethered]) -> bool:
    """After one has failed, the others have a little time to close their records."""
    deadline = float("inf")
    while None in (codes := [child.exit_code for child in children]):
        if any(codes):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return not any(codes)
