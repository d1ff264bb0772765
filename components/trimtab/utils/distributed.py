"""The processes of one job. All run the same code, and meet in these calls in the same order."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TypeVar, cast

from trimtab.errors import TrimtabError
from trimtab.utils.files import atomic_write, report_full_disk

Value = TypeVar("Value")


class Ranks:
    """This one is alone. `training.distributed` has the subclass for many."""

    rank = 0
    size = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, in order."""
        return [value]

    def new_group(self) -> "Ranks":
        """The same ranks, for another thread to meet on."""
        return self

    def run_and_gather(self, work: Callable[[], Value]) -> list[Value]:
        """Every rank's result. One rank's error is raised on all, so that none is left waiting."""
        outcome: tuple[Value | None, Exception | None]
        try:
            outcome = work(), None
        except (TrimtabError, OSError) as error:
            outcome = None, error
        outcomes = self.gather(outcome)
        if failure := next((error for _, error in outcomes if error), None):
            raise failure
        return [cast(Value, result) for result, _ in outcomes]

    def run_on_rank0(self, work: Callable[[], Value]) -> Value:
        """The leader works, and all get its result."""
        return cast(Value, self.run_and_gather(lambda: work() if self.is_main_process else None)[0])

    @contextmanager
    def atomic_dir(self, folder: Path) -> Iterator[Path]:
        """A folder for all to write to, which takes its name once all have done so."""
        with ExitStack() as publishing:

            def begin() -> Path:
                (draft := publishing.enter_context(atomic_write(folder))).mkdir()
                return draft

            with report_full_disk(folder):
                yield self.run_on_rank0(begin)
            self.gather(None)
            self.run_on_rank0(publishing.close)


SINGLE_PROCESS = Ranks()
