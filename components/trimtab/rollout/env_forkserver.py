"""The process that workers are forked from. It loads the environment once, and never PyTorch.

It ends every worker when its owner goes, even by `kill -9`.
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
from trimtab.rollout.env_runner import EnvRunnerFactory, EnvWorker
from trimtab.utils.plugins import describe
from trimtab.utils.processes import die_with

_PR_SET_PDEATHSIG = 1


def main(owner: Connection) -> None:
    sys.path[:] = owner.recv()
    factory: EnvRunnerFactory = owner.recv()
    if not _prepare(factory, owner):
        return
    gc.freeze()  # A worker's collector would otherwise copy every shared page.
    workers: set[int] = set()
    try:
        while True:
            if (doomed := owner.recv()) is None:
                pid = _fork(factory, owner)
                workers.add(pid)
                owner.send(pid)
            else:
                workers.remove(doomed)
                owner.send(_end(doomed))
    except (EOFError, OSError):
        pass
    finally:
        for pid in workers:
            _end(pid)
        os.killpg(0, signal.SIGKILL)  # Whatever `prepare` started goes too.


def _prepare(factory: EnvRunnerFactory, owner: Connection) -> bool:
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


def _fork(factory: EnvRunnerFactory, owner: Connection) -> int:
    with Connection(recv_handle(owner)) as line:
        os.set_inheritable(line.fileno(), False)
        if not (pid := os.fork()):
            owner.close()
            _work(factory, line)
    os.setpgid(pid, pid)  # So that what it starts ends with it.
    return pid


def _work(factory: EnvRunnerFactory, line: Connection) -> NoReturn:
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if numpy_random := sys.modules.get("numpy.random"):
            numpy_random.seed()  # Unlike Python's, its generator is not reseeded by a fork.
        server = EnvWorker(factory)
        with suppress(EOFError, ConnectionError):
            while True:
                line.send(server.handle(line.recv()))
        time.sleep(60)  # The nursery is about to end it, and its children.
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _end(pid: int) -> int:
    for kill in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


if __name__ == "__main__":
    os.set_inheritable(descriptor := int(sys.argv.pop()), False)
    main(Connection(descriptor))
