"""Runs each trial of an arena in its own process. Those processes do not import Prefect."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from queue import SimpleQueue

from trimtab.arena.plan import RunSpec
from trimtab.arena.runs import Trial
from trimtab.errors import TrimtabError
from trimtab.progress import ProgressCallback
from trimtab.stages.context import Context
from trimtab.utils.locks import hold_lock
from trimtab.utils.processes import die_with
from trimtab.utils.runtime import collect_garbage_less_often
from trimtab.workspace import Workspace
from trimtab_flows.interrupts import sigint_blocked


class TrialPool:
    """Runs up to `jobs` trials at once, each with its share of the cores or its GPU."""

    def __init__(self, jobs: int) -> None:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // jobs)))
        # PyTorch and transformers are then imported once, and not for each trial.
        self._context = multiprocessing.get_context("forkserver")
        self._context.set_forkserver_preload(["trimtab.arena.training", __name__])
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        self._free_gpus: SimpleQueue[str] = SimpleQueue()
        for job in range(jobs):
            self._free_gpus.put(gpus[job % len(gpus)])
        self._lock, self._is_closed = threading.Lock(), False
        self._running: set[BaseProcess] = set()

    def run(self, trial: Trial) -> None:
        """Runs a trial and waits for it. Call it from one thread for each job."""
        gpu, log = self._free_gpus.get(), trial.folder / "output.log"
        fields = trial.spec, trial.workspace, trial.fresh_tasks, trial.parent_run, trial.key
        try:
            trial.folder.mkdir(parents=True, exist_ok=True)
            process = self._context.Process(target=_worker, args=(*fields, gpu, log, os.getpid()))
            code = self._run_process(process)
        finally:
            self._free_gpus.put(gpu)
        if code < 0:
            raise TrimtabError(f"It was killed, perhaps for want of memory. See {log}.")
        if code:
            reason = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise TrimtabError(f"{reason.rstrip('.')}. See {log}.")

    def close(self) -> None:
        """Kills the running trials, and refuses new ones."""
        with self._lock:
            self._is_closed = True
            for process in self._running:
                process.kill()

    def _run_process(self, process: BaseProcess) -> int:
        with self._lock:
            if self._is_closed:
                raise TrimtabError("The arena was stopped.")
            resource_tracker.ensure_running()  # Starting it would unblock the signal.
            with sigint_blocked():  # The first trial starts the fork server, which imports PyTorch.
                process.start()
            self._running.add(process)
        wait([process.sentinel])
        with self._lock:  # Starting a process polls the others, and an exit code is read once.
            process.join()
            self._running.remove(process)
        return process.exitcode or 0


def _worker(
    spec: RunSpec,
    workspace: Workspace,
    fresh_tasks: Path,
    parent_run: str,
    key: str,
    gpu: str,
    log: Path,
    arena_pid: int,
) -> None:
    from trimtab.arena.training import train_and_score

    os.setsid()  # Ctrl-C goes to the arena, which then stops its trials.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    die_with(arena_pid)
    gc.freeze()
    collect_garbage_less_often()
    with log.open("a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    if gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    try:
        trial = Trial(spec, Context("rl", workspace, spec.settings), fresh_tasks, parent_run)
        if trial.key != key:
            raise TrimtabError("The code or the data changed while the arena ran. Start it again.")
        with hold_lock(trial.folder / "run.lock", "This run"), ProgressCallback() as callback:
            train_and_score(trial, callback)
    except (TrimtabError, OSError) as error:
        sys.exit(str(error).replace("\n", " "))
