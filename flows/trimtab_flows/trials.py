"""Each run of an arena is a process of its own, with its share of the cores or its GPU."""

import os
import pickle
import subprocess
import sys
import threading
from queue import SimpleQueue

from trimtab.arena.trial import Trial
from trimtab.errors import TrimtabError
from trimtab.locks import hold_lock
from trimtab.stages.context import Context
from trimtab.stages.runner import import_heavy
from trimtab_flows.processes import die_with_owner
from trimtab_flows.terminal import TerminalReporter


class Launcher:
    """Runs `jobs` trials at once, for as many threads."""

    def __init__(self, jobs: int) -> None:
        self._slots: SimpleQueue[dict[str, str]] = SimpleQueue()
        for slot in range(jobs):
            self._slots.put(_share_of_machine(slot, jobs))
        self._lock, self._is_stopped = threading.Lock(), False
        self._started: list[subprocess.Popen[bytes]] = []

    def run(self, trial: Trial) -> None:
        slot, log = self._slots.get(), trial.folder / "output.log"
        try:
            trial.folder.mkdir(parents=True, exist_ok=True)
            with self._lock, log.open("a") as output:
                if self._is_stopped:
                    raise TrimtabError("The arena was stopped.")
                process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=output,
                    env=os.environ | slot,
                    start_new_session=True,  # On Ctrl-C it is `close` that ends it, and only once.
                )
                self._started.append(process)
            order = trial.entry, trial.workspace, trial.fresh_tasks, trial.parent_run
            process.communicate(pickle.dumps((*order, trial.key)))
        finally:
            self._slots.put(slot)
        if process.returncode < 0:
            raise TrimtabError(f"It was killed, perhaps for want of memory. See {log}.")
        if process.returncode:
            reason = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise TrimtabError(f"{reason} See {log}.")

    def close(self) -> None:
        with self._lock:
            self._is_stopped = True
        for process in self._started:
            process.kill()
            process.wait()


def _share_of_machine(slot: int, jobs: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0))
    share = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, cores // jobs))}
    if gpus := [each for each in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if each]:
        share["CUDA_VISIBLE_DEVICES"] = gpus[slot % len(gpus)]
    return share


def _main() -> None:
    die_with_owner()
    entry, workspace, fresh_tasks, parent_run, key = pickle.load(sys.stdin.buffer)
    trial = Trial(entry, Context("rl", workspace, entry.settings), fresh_tasks, parent_run)
    if trial.key != key:
        sys.exit("The code or the data changed while the arena ran. Start it again.")
    play = import_heavy("trimtab.arena.playing").play
    try:
        with hold_lock(trial.folder / "run.lock", "This run"), TerminalReporter() as reporter:
            if not trial.is_done:
                play(trial, reporter)
    except (TrimtabError, OSError) as error:
        sys.exit(str(error).replace("\n", " "))


if __name__ == "__main__":
    _main()
