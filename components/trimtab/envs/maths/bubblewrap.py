"""Runs Python in a bubblewrap sandbox.

The code has no network, and sees only the system's and Python's programs and libraries.
"""

import errno
import os
import platform
import shutil
import site
import struct
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from trimtab.envs.maths.sandbox import Limits, Result
from trimtab.errors import EpisodeError

# For each machine: the kernel's architecture id, the number of `clone`, and the system calls to
# refuse. Those are fork, vfork and clone3, which start processes, and shmget, msgget and
# memfd_create, which allocate memory that no limit counts.
_MACHINES = {
    "x86_64": (0xC000003E, 56, (57, 58, 435, 29, 68, 319)),
    "aarch64": (0xC00000B7, 220, (435, 194, 186, 279)),
}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.ENOSYS
_X32_CALL, _CLONE_THREAD = 0x40000000, 0x10000


# The base interpreter, if this is a virtual environment.
_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_OUTPUT_BYTES = 1 << 20
_SCRATCH_BYTES = 64 << 20
_STARTED = "\x02"

# The _STARTED marker distinguishes a program that failed from a sandbox that never ran it.
_BOOTSTRAP = f"""
import os, resource, sys
for name, limit in (("AS", int(sys.argv.pop())), ("FSIZE", {_OUTPUT_BYTES}), ("CORE", 0)):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
source = sys.stdin.read()
os.write(1, {_STARTED.encode()!r})
exec(compile(source, "main.py", "exec"), {{"__name__": "__main__"}})
"""


@dataclass(frozen=True)
class Bubblewrap:
    """Runs each script in a new bubblewrap sandbox on this machine."""

    limits: Limits

    def run(self, code: str) -> Result:
        if not (program := shutil.which("bwrap")):
            raise EpisodeError("bwrap is not on the PATH")
        with ExitStack() as stack:
            # Use files instead of pipes, so that the file size limit also caps the output.
            source, stdout, stderr, rules = (stack.enter_context(TemporaryFile()) for _ in range(4))
            _write_and_rewind(source, code.encode(errors="replace"))
            _write_and_rewind(rules, seccomp := _seccomp_filter() or b"")
            seccomp_args = ["--seccomp", str(rules.fileno())] if seccomp else []
            python = [_PYTHON, "-suc", _BOOTSTRAP]
            try:
                subprocess.run(
                    [
                        program,
                        *_isolation_args(),
                        *seccomp_args,
                        *python,
                        str(self.limits.memory_mb << 20),
                    ],
                    stdin=source,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=[rules.fileno()],
                    env=_environment_variables(),
                    timeout=self.limits.seconds,
                    check=False,
                )
                timed_out = False
            except subprocess.TimeoutExpired:
                timed_out = True
            printed, errors = _read(stdout), _read(stderr)
        if not printed.startswith(_STARTED):
            raise EpisodeError(f"bubblewrap did not start Python: {errors.strip() or 'timed out'}")
        return Result(printed.removeprefix(_STARTED), errors, timed_out)


def _seccomp_filter() -> bytes | None:
    """Returns a BPF program that forbids new processes, or None on an unlisted architecture."""
    if platform.machine() not in _MACHINES:
        return None
    architecture, clone, refused = _MACHINES[platform.machine()]
    refuse, allow = (_RETURN, 0, 0, _REFUSE), (_RETURN, 0, 0, _ALLOW)
    # Each instruction is (opcode, jump if true, jump if false, operand).
    program = [
        *((_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse),
        *((_LOAD, 0, 0, _NUMBER), (_IF_ANY_BIT, 0, 1, _X32_CALL), refuse),
        *(step for number in refused for step in ((_IF_EQUAL, 0, 1, number), refuse)),
        *((_IF_EQUAL, 1, 0, clone), allow),
        *((_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_ANY_BIT, 1, 0, _CLONE_THREAD), refuse, allow),
    ]
    return b"".join(struct.pack("HBBI", *step) for step in program)


def _site_packages() -> list[str]:
    return [folder for folder in site.getsitepackages() if Path(folder).is_dir()]


def _environment_variables() -> dict[str, str]:
    threads = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
    python = {
        "PYTHONPATH": os.pathsep.join(_site_packages()),
        "PYTHONHASHSEED": "0",
        "PYTHONUTF8": "1",
    }
    return {"HOME": "/tmp", **threads, **python}


def _isolation_args() -> list[str]:
    prefixes = ("/", "/usr", "/usr/local", os.path.realpath(sys.base_prefix))
    folders = [str(Path(prefix, name)) for prefix in prefixes for name in ("bin", "lib", "lib64")]
    visible = dict.fromkeys([*folders, "/etc/ld.so.cache", *_site_packages()])
    return [
        *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
        *("--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
        *(word for path in visible for word in ("--ro-bind-try", path, path)),
        *("--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"),
    ]


def _write_and_rewind(file: IO[bytes], content: bytes) -> None:
    file.write(content)
    file.seek(0)


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(_OUTPUT_BYTES).decode(errors="replace")
