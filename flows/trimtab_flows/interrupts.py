"""Makes Ctrl-C end a command with one line, at any moment.

It imports only small modules of the standard library, so that it is in place before the rest loads.
"""

import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

INTERRUPTED = 130
"""The exit code after Ctrl-C, as in a shell."""

OWNER_PID = "TRIMTAB_OWNER_PID"
"""The variable that tells a stage which process holds the workspace lock on its behalf."""

SUPERVISED = "TRIMTAB_SUPERVISED"
"""The variable that tells a rank that the stage which started it reports its failure."""

_RETRY_SECONDS, _SECONDS_FOR_IMPORT, _SECONDS_TO_EXIT = 0.02, 1.0, 3.0


class Interrupts:
    """Handles Ctrl-C for a whole process, and tells the user how to go on.

    Args:
        advice: The line to print after an interruption.
    """

    def __init__(self, advice: str) -> None:
        self._advice = advice
        self._first_at: float | None = None

    @property
    def has_happened(self) -> bool:
        """Whether there was an interrupt, which a library may have turned into another error."""
        return self._first_at is not None

    def install(self) -> None:
        """Takes over SIGINT, unless it is ignored, as in a background job."""
        if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
            signal.signal(signal.SIGINT, self._on_signal)
        sys.unraisablehook = self._on_unraisable

    def report(self) -> int:
        """Prints the advice, unless a parent process will, and returns the exit code."""
        advice, self._advice = self._advice, ""
        if advice and not {OWNER_PID, SUPERVISED} & os.environ.keys():
            print(advice, file=sys.stderr, flush=True)
        return INTERRUPTED

    def prepare_exit(self, code: int) -> None:
        """Lets a further Ctrl-C end the process at once, since only Python's shutdown is left."""
        self._advice = ""
        for number in (signal.SIGINT, signal.SIGALRM):
            signal.signal(number, lambda *_: self._exit(code))
        if code == INTERRUPTED:  # Python would wait for threads, such as one that calls a judge.
            signal.setitimer(signal.ITIMER_REAL, _SECONDS_TO_EXIT)

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        """Raises `KeyboardInterrupt`, but never inside an import.

        There, libraries swallow it, report it as a broken install, or abort in C++. A long import
        ends the process instead, which is safe because every command survives `kill -9`.
        """
        self._first_at = self._first_at or time.monotonic()
        if not _is_importing(frame):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt
        if time.monotonic() - self._first_at > _SECONDS_FOR_IMPORT:
            self._exit(INTERRUPTED)
        self._retry()

    def _on_unraisable(self, unraisable: "sys.UnraisableHookArgs") -> None:
        """In `__del__` or a weakref's callback, Python would print the interrupt and carry on."""
        if isinstance(unraisable.exc_value, KeyboardInterrupt):
            self._retry()
        else:
            sys.__unraisablehook__(unraisable)

    def _retry(self) -> None:
        signal.signal(signal.SIGALRM, self._on_signal)
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)

    def _exit(self, code: int) -> None:
        with suppress(OSError, ValueError, RuntimeError):  # A stream may be closed, or in a write.
            sys.stdout.flush()
        try:
            self.report()
        finally:
            os._exit(code)


def _is_importing(frame: FrameType | None) -> bool:
    while frame and not frame.f_code.co_filename.startswith("<frozen importlib._bootstrap"):
        frame = frame.f_back
    return frame is not None


@contextmanager
def sigint_blocked() -> Iterator[None]:
    """Holds SIGINT back from this thread, and from a child that it starts until that unblocks it.

    Ctrl-C during the child's imports then prints no traceback.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextmanager
def sigint_ignored() -> Iterator[None]:
    """Ignores Ctrl-C, in children too, during a short last step that cannot be left half done."""
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)
