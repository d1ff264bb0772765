"""Runs Python with no network, and with no files but the system's programs and libraries."""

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

# The kernel's id of the architecture, its `clone`, and the calls to refuse: fork, vfork, and
# clone3, shmget, msgget and memfd_create, which take memory that no limit counts.
_MACHINES = {
    "x86_64": (0xC000003E, 56, (57, 58, 435, 29, 68, 319)),
    "aarch64": (0xC00000B7, 220, (435, 194, 186, 279)),
}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _REFUSE = 0x7FFF0000, 0x00050000 | errno.ENOSYS
_X32_CALL, _CLONE_THREAD = 0x40000000, 0x10000


def single_process_filter() -> bytes | None:
    """Classic BPF, or None on a machine whose call numbers are not listed."""
    if platform.machine() not in _MACHINES:
        return None
    architecture, clone, refused = _MACHINES[platform.machine()]
    refuse, allow = (_RETURN, 0, 0, _REFUSE), (_RETURN, 0, 0, _ALLOW)
    # Each is an operation, how many to skip if true and if false, and an operand.
    program = [
        *((_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, architecture), refuse),
        *((_LOAD, 0, 0, _NUMBER), (_IF_ANY_BIT, 0, 1, _X32_CALL), refuse),
        *(step for number in refused for step in ((_IF_EQUAL, 0, 1, number), refuse)),
        *((_IF_EQUAL, 1, 0, clone), allow),
        *((_LOAD, 0, 0, _FIRST_ARGUMENT), (_IF_ANY_BIT, 1, 0, _CLONE_THREAD), refuse, allow),
    ]
    return b"".join(struct.pack("HBBI", *step) for step in program)


# The interpreter that a virtual environment stands on.
_PYTHON = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
_OUTPUT_BYTES = 1 << 20
_SCRATCH_BYTES = 64 << 20
_STARTED = "\x02"

# The mark tells a program that failed from a sandbox that never ran it.
_BOOT = f"""
import os, resource, sys
for name, limit in (("AS", int(sys.argv.pop())), ("FSIZE", {_OUTPUT_BYTES}), ("CORE", 0)):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
source = sys.stdin.read()
os.write(1, {_STARTED.encode()!r})
exec(compile(source, "main.py", "exec"), {{"__name__": "__main__"}})
"""


@dataclass(frozen=True)
class Bubblewrap:
    limits: Limits

    def run(self, code: str) -> Result:
        if not (program := shutil.which("bwrap")):
            raise EpisodeError("bwrap is not on the PATH")
        with ExitStack() as stack:
            # Files, and not pipes, so that the limit on file size caps the output too.
            source, stdout, stderr, rules = (stack.enter_context(TemporaryFile()) for _ in range(4))
            _fill(source, code.encode(errors="replace"))
            _fill(rules, seccomp := single_process_filter() or b"")
            filtering = ["--seccomp", str(rules.fileno())] if seccomp else []
            python = [_PYTHON, "-suc", _BOOT]
            try:
                subprocess.run(
                    [program, *_isolation(), *filtering, *python, str(self.limits.memory_mb << 20)],
                    stdin=source,
                    stdout=stdout,
                    stderr=stderr,
                    pass_fds=[rules.fileno()],
                    env=_variables(),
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


def _packages() -> list[str]:
    return [folder for folder in site.getsitepackages() if Path(folder).is_dir()]


def _variables() -> dict[str, str]:
    threads = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
    python = {"PYTHONPATH": os.pathsep.join(_packages()), "PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
    return {"HOME": "/tmp", **threads, **python}


def _isolation() -> list[str]:
    prefixes = ("/", "/usr", "/usr/local", os.path.realpath(sys.base_prefix))
    folders = [str(Path(prefix, name)) for prefix in prefixes for name in ("bin", "lib", "lib64")]
    visible = dict.fromkeys([*folders, "/etc/ld.so.cache", *_packages()])
    return [
        *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
        *("--size", str(_SCRATCH_BYTES), "--tmpfs", "/tmp", "--chdir", "/tmp"),
        *(word for path in visible for word in ("--ro-bind-try", path, path)),
        *("--dev", "/dev", "--remount-ro", "/dev", "--remount-ro", "/"),
    ]


def _fill(file: IO[bytes], content: bytes) -> None:
    file.write(content)
    file.seek(0)


def _read(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read(_OUTPUT_BYTES).decode(errors="replace")
