"""Runs stages through DVC, so that `dvc repro` and the flow share one graph and one cache."""

import logging
import os
import sysconfig
import threading
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path

from dvc.exceptions import DvcException
from dvc.repo import Repo
from dvc.repo.reproduce import plan_repro
from dvc.stage.exceptions import StageCmdFailedError

from trimtab.errors import TrimtabError
from trimtab.stages.graph import FINGERPRINT
from trimtab.workspace import Workspace
from trimtab_flows import fork_server
from trimtab_flows.failures import forget_failure, noted_failure

_POLL_SECONDS = 0.2
_SECONDS_TO_CLOSE = 3


@contextmanager
def open_repo(workspace: Workspace) -> Iterator[Repo]:
    logging.getLogger("dvc").setLevel(logging.ERROR)
    # DVC rewrites this file in place, and would refuse to start on what a kill left of it.
    locks = workspace.root / ".dvc/tmp/rwlock"
    if locks.exists() and not locks.stat().st_size:
        locks.unlink()
    try:
        with Repo(str(workspace.root)) as repo:
            yield repo
    except DvcException as error:
        cause = f": {error.__cause__}" if error.__cause__ else ""
        raise TrimtabError(f"DVC: {error}{cause}") from error


def stage_order(workspace: Workspace) -> list[str]:
    """The stages of the workspace's own `dvc.yaml`, each after those that it depends on."""
    with open_repo(workspace) as repo:
        plan = plan_repro(repo.index.graph, list(repo.stage.collect("dvc.yaml")))
        return [stage.addressing for stage in plan if stage.addressing != FINGERPRINT]


def stale_stages(workspace: Workspace) -> set[str]:
    with open_repo(workspace) as repo:
        return set(repo.status())


def track(workspace: Workspace, folder: Path) -> None:
    with open_repo(workspace) as repo:
        repo.add(str(folder))


def reproduce(workspace: Workspace, stage: str) -> bool:
    """Runs a stage if it is out of date, and says whether it was."""
    outcome: Future[bool] = Future()

    def work() -> None:
        try:
            outcome.set_result(_reproduce(workspace, stage))
        except BaseException as error:
            outcome.set_exception(error)

    # In the main thread DVC ignores SIGINT, trusting that the stage is sent it too.
    threading.Thread(target=work, daemon=True).start()
    try:
        while not wait([outcome], _POLL_SECONDS).done:  # Another thread may get the signal.
            pass
    except KeyboardInterrupt:
        wait([outcome], _SECONDS_TO_CLOSE)
        raise
    return outcome.result()


def _reproduce(workspace: Workspace, stage: str) -> bool:
    # `dvc.yaml` calls `trimtab`, and must get this one even if its environment is not active.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    forget_failure(workspace)
    with open_repo(workspace) as repo:
        # A fork would escape whatever the user has put around the command, such as `taskset`.
        is_plain = repo.stage.get_target(stage).cmd == f"trimtab stage {stage}"
        variables = {"PATH": path} | ({} if is_plain else {fork_server.SERVER: ""})
        try:
            return bool(repo.reproduce(stage, single_item=True, run_env=variables))
        except DvcException as error:
            if isinstance(error.__cause__, StageCmdFailedError):
                raise noted_failure(workspace, stage) from None
            raise
