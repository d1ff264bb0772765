"""Starts the processes of a training stage, and ends them all when one fails."""

import os
import shlex
import shutil
import sys
import sysconfig
import tempfile
import time
import traceback
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import NoReturn, Self

from trimtab.callbacks import NO_CALLBACK
from trimtab.errors import SettingsError, TransientError
from trimtab.settings import Settings, load_settings
from trimtab.stages.runner import run_stage
from trimtab.utils.processes import GRACE_SECONDS, ManagedProcess, interrupt_on_signals
from trimtab.workspace import Workspace
from trimtab_flows.failures import clear_failures, rank_failure, record_failure
from trimtab_flows.interrupts import SUPERVISED
from trimtab_flows.stage_output import stage_callback

_RENDEZVOUS = "TRIMTAB_RENDEZVOUS"
_TRAINING_STAGES = ("sft", "rl")


def is_rank(stage: str) -> bool:
    """Returns whether a launcher started this process as one rank of a training stage."""
    return stage in _TRAINING_STAGES and {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys()


@dataclass(frozen=True)
class Job:
    """A training stage that runs as several processes, or under a launcher such as torchrun."""

    stage: str
    processes: int
    launcher: list[str]

    @classmethod
    def for_stage(cls, stage: str, settings: Settings) -> Self | None:
        """Returns the stage's job, or None if the stage runs in the current process."""
        if stage not in _TRAINING_STAGES:
            return None
        processes, launcher = getattr(settings, stage).processes, getattr(settings.launch, stage)
        words = shlex.split((launcher or "").replace("{processes}", str(processes)))
        if words:
            search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
            if not (program := shutil.which(words[0], path=search_path)):
                raise SettingsError(f"launch.{stage}: there is no program '{words[0]}'.")
            words[0] = program
        return cls(stage, processes, words) if words or processes > 1 else None

    def run(self, workspace: Workspace) -> None:
        """Starts the processes and waits for them. Raises the error of a rank that failed."""
        clear_failures(workspace)
        command = [*self.launcher, sys.executable, "-Pm", "trimtab_flows", "stage", self.stage]
        with ExitStack() as cleanup:
            rendezvous_dir = cleanup.enter_context(tempfile.TemporaryDirectory())
            children = []
            for environment in self._environments(rendezvous_dir):
                children.append(ManagedProcess(command, environment))
                cleanup.callback(children[-1].close)
            has_succeeded = _wait(children)
        if not has_succeeded:
            who = "The launcher or a process" if self.launcher else "A process"
            raise rank_failure(workspace) or TransientError(
                f"{who} of the {self.stage} stage died, perhaps for want of memory."
            )

    def _environments(self, rendezvous_dir: str) -> list[dict[str, str]]:
        threads = max(1, len(os.sched_getaffinity(0)) // self.processes)
        common = {"OMP_NUM_THREADS": str(threads), **os.environ, SUPERVISED: "1"}
        if self.launcher:
            return [common]
        # The ranks connect through a file, since a TCP rendezvous listens on every interface.
        size = str(self.processes)
        common |= {_RENDEZVOUS: f"file://{rendezvous_dir}/ranks", "WORLD_SIZE": size}
        return [common | {"RANK": rank, "LOCAL_RANK": rank} for rank in map(str, range(int(size)))]


def _wait(children: list[ManagedProcess]) -> bool:
    """Returns whether all succeeded. After one fails, the others get a little time to clean up."""
    deadline = float("inf")
    while None in (codes := [child.exit_code for child in children]):
        if any(codes):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if time.monotonic() > deadline:
            return False
        time.sleep(0.05)
    return not any(codes)


def run_rank(stage: str, workspace: Workspace) -> NoReturn:
    """Runs one rank of a training stage, and exits.

    It skips the interpreter's shutdown, because threads may be waiting for ranks that are gone.
    """
    interrupt_on_signals()
    rank, code = int(os.environ["RANK"]), 1
    try:
        with record_failure(workspace, rank):
            code = 0 if _train(stage, workspace) else 1
    except SystemExit as end:
        if SUPERVISED not in os.environ:
            cause = str(end.__cause__) or "Interrupted. The same command resumes the stage."
            print(f"Error: {cause}", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(code)


def _train(stage: str, workspace: Workspace) -> bool:
    """Returns False if another rank died. That rank or the supervisor reports the cause."""
    settings = load_settings(workspace.params)
    _check_layout(stage, settings)
    from trimtab.models.devices import choose_device
    from trimtab.training.engines.process_group import PeerWatchdog, join

    ranks = join(choose_device(settings.compute), os.environ.get(_RENDEZVOUS))
    watchdog = PeerWatchdog()
    try:
        with stage_callback() if ranks.is_main_process else nullcontext(NO_CALLBACK) as callback:
            run_stage(stage, workspace, callback, ranks)
        ranks.gather(None)
    except RuntimeError:
        if not watchdog.is_cut.wait(2):
            raise
        if SUPERVISED not in os.environ:
            print("Error: Another process of the job ended.", file=sys.stderr)
        return False
    return True


def _check_layout(stage: str, settings: Settings) -> None:
    size = int(os.environ["WORLD_SIZE"])
    if size > 1 and getattr(settings, stage).engine == "torch":
        raise SettingsError(f"{stage}.engine: torch is one process. Use deepspeed.")
    spans_machines = size > int(os.environ.get("LOCAL_WORLD_SIZE", size))
    if stage == "rl" and settings.sampler.starts_servers and spans_machines:
        raise SettingsError(
            "The vLLM servers that Trimtab starts listen on loopback, which other machines cannot "
            "reach. Run your own, and list them in sampler.servers."
        )
