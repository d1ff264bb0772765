"""Defines the collective operations of a multi-process job.

Every rank runs the same code, and must make these calls in the same order.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar, cast

from trimtab.errors import TrimtabError
from trimtab.utils.files import atomic_write, report_full_disk

Value = TypeVar("Value")


class Ranks:
    """Implements the collective operations for a single process.

    `TorchRanks` overrides them for a `torch.distributed` job.
    """

    rank = 0
    size = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's `value` on every rank, in rank order (an all-gather)."""
        return [value]

    def new_group(self) -> "Ranks":
        """Returns the same ranks in a new process group, which another thread can use."""
        return self

    def run_and_gather(self, function: Callable[[], Value]) -> list[Value]:
        """Calls `function` on every rank, and returns all the results in rank order.

        A TrimtabError or OSError on one rank is raised on all of them, so that none hangs.
        """
        outcome: tuple[Value | None, Exception | None]
        try:
            outcome = function(), None
        except (TrimtabError, OSError) as error:
            outcome = None, error
        outcomes = self.gather(outcome)
        if failure := next((error for _, error in outcomes if error), None):
            raise failure
        return [cast(Value, result) for result, _ in outcomes]

    def run_on_rank0(self, function: Callable[[], Value]) -> Value:
        """Calls `function` on rank 0 only, and returns its result on every rank."""
        return cast(
            Value, self.run_and_gather(lambda: function() if self.is_main_process else None)[0]
        )

    @contextmanager
    def atomic_dir(self, folder: Path) -> Iterator[Path]:
        """Yields a temporary folder for all ranks to write to, then renames it to `folder`."""
        with ExitStack() as stack:

            def create() -> Path:
                (temp_dir := stack.enter_context(atomic_write(folder))).mkdir()
                return temp_dir

            with report_full_disk(folder):
                yield self.run_on_rank0(create)
            self.gather(None)
            self.run_on_rank0(stack.close)


SINGLE_PROCESS = Ranks()
