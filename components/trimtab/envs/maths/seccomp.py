"""A seccomp filter that keeps code to one process, so that its memory limit is the whole limit.

A limit on the number of processes would not hold for root.
"""

import errno
import platform
import struct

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
