"""Runs stages through DVC, so that `dvc repro` and the flow share one graph and one cache."""

import json
import logging
import os
import sysconfig
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from dvc.exceptions import CheckoutError, DvcException
from dvc.repo import Repo
from dvc.repo.reproduce import plan_repro
from dvc.stage.exceptions import StageCmdFailedError

from trimtab.errors import DataError, TransientError, TrimtabError
from trimtab.stages.context import FINGERPRINT
from trimtab.utils.files import read_json, write_json
from trimtab.utils.hashing import digest, digest_path
from trimtab.workspace import Workspace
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
        try:
            return bool(repo.reproduce(stage, single_item=True, run_env={"PATH": path}))
        except DvcException as error:
            if isinstance(error.__cause__, StageCmdFailedError):
                raise noted_failure(workspace, stage) from None
            raise


def awaits_push(workspace: Workspace) -> bool:
    wanted, note = _push_key(workspace), workspace.state / "pushed.json"
    return wanted is not None and not (note.exists() and read_json(note)["key"] == wanted)


def push(workspace: Workspace) -> int:
    """Gives the number of files that were sent."""
    with open_repo(workspace) as repo:
        try:
            count: int = repo.push()
        except Exception as error:  # Each kind of remote fails in a way of its own.
            if "is not installed" in str(error) or "requires" in str(error):
                raise TrimtabError(f"dvc push failed: {error}") from error
            cause = f" ({error.__cause__})" if error.__cause__ else ""
            raise TransientError(f"dvc push failed: {error}{cause}.") from error
    write_json(workspace.state / "pushed.json", {"key": _push_key(workspace)})
    return count


def fetch_into(target: Workspace, source: Workspace) -> None:
    """Checks out what `target` has locked, from the cache and the remotes of `source`."""
    with open_repo(source) as repo:
        remote = repo.config["core"].get("remote")
        remotes, cache = repo.config["remote"], repo.cache.local_cache_dir
    with open_repo(target) as repo, repo.config.edit("local") as config:
        config["cache"]["dir"] = cache
        config["remote"].update(remotes)
        config["core"].update({"remote": remote} if remote else {})
    with open_repo(target) as repo:
        try:
            repo.checkout()
        except CheckoutError as error:
            if not remote:
                raise DataError(
                    f"DVC's cache lacks {', '.join(error.target_infos)}, and there is no remote."
                ) from error
            repo.pull()


def uncache(workspace: Workspace, unwanted: set[str], wanted: set[str]) -> None:
    """Deletes outputs from the local cache, unless the workspace, a branch or a tag has them."""
    with open_repo(workspace) as repo, repo.lock:
        cache = repo.cache.local
        used = repo.used_objs(all_branches=True, all_tags=True).values()
        wanted = wanted | {each.value for hashes in used for each in hashes}
        doomed = _with_contents(cache, unwanted) - _with_contents(cache, wanted)
        # Listings last: after a crash they still lead to their files.
        for md5 in sorted(doomed, key=lambda md5: md5.endswith(".dir")):
            Path(cache.oid_to_path(md5)).unlink(missing_ok=True)


def _with_contents(cache: Any, hashes: Iterable[str]) -> set[str]:
    found = set(hashes)
    for md5 in [each for each in found if each.endswith(".dir")]:
        with suppress(FileNotFoundError):
            found |= {file["md5"] for file in json.loads(Path(cache.oid_to_path(md5)).read_bytes())}
    return found


def _push_key(workspace: Workspace) -> str | None:
    """Stands for what is locked and where it should go. None without a default remote."""
    with open_repo(workspace) as repo:
        if not (remote := repo.config["core"].get("remote")):
            return None
        url = repo.config["remote"].get(remote, {}).get("url")
    return digest([url, digest_path(workspace.root / "dvc.lock")])
