"""Each run of an arena is a process of its own, with its share of the cores or its GPU."""

import gc
import multiprocessing
import os
import sys
import threading
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from queue import SimpleQueue

from trimtab.arena.plan import Entry
from trimtab.arena.runs import Trial
from trimtab.errors import TrimtabError
from trimtab.progress import ProgressCallback
from trimtab.stages.context import Context
from trimtab.utils.locks import hold_lock
from trimtab.workspace import Workspace
from trimtab_flows.processes import die_with_owner


class Launcher:
    """Runs `jobs` trials at once, for as many threads."""

    def __init__(self, jobs: int) -> None:
        os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // jobs)))
        # PyTorch and transformers are then imported once, and not for each run.
        self._forks = multiprocessing.get_context("forkserver")
        self._forks.set_forkserver_preload(["trimtab.arena.training", __name__])
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        self._free: SimpleQueue[str] = SimpleQueue()
        for job in range(jobs):
            self._free.put(gpus[job % len(gpus)])
        self._lock, self._is_closed = threading.Lock(), False
        self._running: set[BaseProcess] = set()

    def run(self, trial: Trial) -> None:
        gpu, log = self._free.get(), trial.folder / "output.log"
        order = trial.entry, trial.workspace, trial.fresh_tasks, trial.parent_run, trial.key
        try:
            trial.folder.mkdir(parents=True, exist_ok=True)
            code = self._complete(self._forks.Process(target=_work, args=(*order, gpu, log)))
        finally:
            self._free.put(gpu)
        if code < 0:
            raise TrimtabError(f"It was killed, perhaps for want of memory. See {log}.")
        if code:
            reason = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise TrimtabError(f"{reason.rstrip('.')}. See {log}.")

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for process in self._running:
                process.kill()

    def _complete(self, process: BaseProcess) -> int:
        with self._lock:
            if self._is_closed:
                raise TrimtabError("The arena was stopped.")
            process.start()
            self._running.add(process)
        wait([process.sentinel])
        with self._lock:  # Starting a process polls the others, and an exit code is read once.
            process.join()
            self._running.remove(process)
        return process.exitcode or 0


def _work(
    entry: Entry, workspace: Workspace, tasks: Path, parent: str, key: str, gpu: str, log: Path
) -> None:
    from trimtab.arena.training import play

    os.setsid()  # Ctrl-C is for the arena, which then ends its runs.
    die_with_owner()
    gc.freeze()
    with log.open("a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    if gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = gpu
    try:
        trial = Trial(entry, Context("rl", workspace, entry.settings), tasks, parent)
        if trial.key != key:
            raise TrimtabError("The code or the data changed while the arena ran. Start it again.")
        with hold_lock(trial.folder / "run.lock", "This run"), ProgressCallback() as callback:
            play(trial, callback)
    except (TrimtabError, OSError) as error:
        sys.exit(str(error).replace("\n", " "))
