"""The process that the workers of an environment or an agent are forked from.

It loads the environment once, and never imports PyTorch, after which forking is unsafe. It kills
every worker when the process that started it ends, even by `kill -9`.
"""

import ctypes
import gc
import os
import signal
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import NoReturn

from trimtab.errors import SettingsError
from trimtab.rollout.env_runner import WorkerFactory
from trimtab.utils import callables
from trimtab.utils.plugins import describe
from trimtab.utils.processes import die_with

_PR_SET_PDEATHSIG = 1


def main(owner: Connection) -> None:
    """Serves a `ForkServer`, which sends None to fork a worker, or a pid to kill one."""
    sys.path[:] = owner.recv()
    factory: WorkerFactory = callables.loads(owner.recv())
    if not _prepare(factory, owner):
        return
    gc.freeze()  # A worker's garbage collector would otherwise copy every shared page.
    workers: set[int] = set()
    try:
        while True:
            if (pid_to_kill := owner.recv()) is None:
                pid = _fork(factory, owner)
                workers.add(pid)
                owner.send(pid)
            else:
                workers.remove(pid_to_kill)
                owner.send(_kill(factory, pid_to_kill))
    except (EOFError, OSError):
        pass
    finally:
        for pid in workers:
            _kill(factory, pid)
        os.killpg(0, signal.SIGKILL)  # Also kills whatever `prepare` started.


def _prepare(factory: WorkerFactory, owner: Connection) -> bool:
    stop_watching = die_with(os.getppid(), whole_group=True)
    try:
        factory.prepare()
    except Exception as error:
        owner.send(SettingsError(describe(error)))
        return False
    finally:
        stop_watching()
    owner.send(None)
    return True


def _fork(factory: WorkerFactory, owner: Connection) -> int:
    with Connection(recv_handle(owner)) as conn:
        os.set_inheritable(conn.fileno(), False)
        if not (pid := os.fork()):
            owner.close()
            _run_worker(factory, conn)
    os.setpgid(pid, pid)  # With its own process group, its children can be killed with it.
    return pid


def _run_worker(factory: WorkerFactory, conn: Connection) -> NoReturn:
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()  # Unlike Python's, its generator is not reseeded by a fork.
        worker = factory.worker()
        with suppress(EOFError, ConnectionError):
            while True:
                conn.send(worker.handle(conn.recv()))
        time.sleep(60)  # The fork server is about to kill this worker and its children.
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _kill(factory: WorkerFactory, pid: int) -> int:
    factory.before_kill(pid)
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    os.set_inheritable(descriptor := int(sys.argv.pop()), False)
    main(Connection(descriptor))
