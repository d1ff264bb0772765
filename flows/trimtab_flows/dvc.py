"""Runs stages through DVC, so that `dvc repro` and the flows share one graph and one cache."""

import json
import os
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any

from dvc.exceptions import CheckoutError
from dvc.repo import Repo, lock_repo
from dvc.repo.reproduce import plan_repro
from dvc.stage import PipelineStage, Stage

from trimtab.errors import DataError, SettingsError, TransientError, TrimtabError
from trimtab.settings import parse_yaml
from trimtab.stages.context import FINGERPRINT, stage_names
from trimtab.utils.files import read_json, read_text, write_json
from trimtab.utils.hashing import digest, digest_path
from trimtab.utils.settings import suggest
from trimtab.workspace import Workspace
from trimtab_flows import dvc_repro
from trimtab_flows.dvc_repro import open_repo
from trimtab_flows.failures import clear_failures, stage_failure
from trimtab_flows.interrupts import OWNER_PID, sigint_blocked
from trimtab_flows.stage_output import WRITE_EVENTS

_POLL_SECONDS = 0.2
_SECONDS_TO_CLOSE = 3


@dataclass(frozen=True)
class StageNode:
    """One stage in the workspace's graph."""

    upstream: list[str]
    """The stages whose outputs it reads."""
    outputs: dict[str, Path]
    """The absolute path of each output, by its path in the workspace."""
    runs_first: bool
    """Whether it is a user's stage that runs before `fingerprint`, which may hash its outputs."""


@contextmanager
def open_stages(
    workspace: Workspace, holds_lock: bool = True
) -> Iterator[tuple[Repo, dict[Stage, str]]]:
    """Yields the repository, and the name of each stage of `dvc.yaml` after those it depends on."""
    # DVC would expand aliases without a limit.
    parse_yaml(read_text(workspace.root / "dvc.yaml"), "dvc.yaml")
    with open_repo(workspace, holds_lock) as repo:
        targets = [stage for stage in repo.index.stages if stage.path_in_repo == "dvc.yaml"]
        yield repo, {stage: _name(stage) for stage in plan_repro(repo.index.graph, targets)}


def stage_graph(workspace: Workspace) -> dict[str, StageNode]:
    """Returns the stages of the workspace's `dvc.yaml` by name, each after those it depends on."""
    with open_stages(workspace) as (repo, names):
        graph, order = repo.index.graph, list(names)
        after_ours = {stage for stage in order if _name(stage) in (FINGERPRINT, *stage_names())}
        for stage in order:
            if not after_ours.isdisjoint(graph.successors(stage)):
                after_ours.add(stage)
        return {
            _name(stage): StageNode(
                [name for name in map(_name, graph.successors(stage)) if name != FINGERPRINT],
                {os.path.relpath(o.fs_path, repo.root_dir): Path(o.fs_path) for o in stage.outs},
                stage not in after_ours and bool(stage.outs or after_ours.isdisjoint(order[:at])),
            )
            for at, stage in enumerate(order)
            if _name(stage) != FINGERPRINT
        }


def split_stages(workspace: Workspace, until: str | None = None) -> tuple[list[str], list[str]]:
    """Returns the stages that run before `fingerprint` and those after it, up to `until`."""
    graph = stage_graph(workspace)
    if until is not None and until not in graph:
        raise SettingsError(f"There is no stage '{until}'. {suggest(until, list(graph))}")
    names = sorted(graph, key=lambda name: not graph[name].runs_first)
    names = names[: names.index(until) + 1] if until else names
    first = [name for name in names if graph[name].runs_first]
    return first, names[len(first) :]


def _name(stage: Stage) -> str:
    """Returns the stage's DVC target as seen from the workspace, whatever the working directory."""
    if not isinstance(stage, PipelineStage):
        return str(stage.path_in_repo)
    path = stage.path_in_repo
    return str(stage.name) if path == "dvc.yaml" else f"{path}:{stage.name}"


def stale_stages(workspace: Workspace, names: Collection[str]) -> set[str]:
    """Returns which of these stages are out of date, by the fingerprints as they are on disk."""
    with open_repo(workspace) as repo, lock_repo(repo):
        stages = (stage for stage in repo.index.stages if _name(stage) in names)
        return {_name(stage) for stage in stages if stage.status(check_updates=True)}


def track(workspace: Workspace, folder: Path) -> None:
    """Runs `dvc add` on a folder."""
    with open_repo(workspace) as repo:
        repo.add(str(folder))


def reproduce(
    workspace: Workspace, stage: str, on_line: Callable[[str], None] | None = None
) -> bool:
    """Runs one stage if it is out of date, and returns whether it was.

    Args:
        workspace: A workspace whose lock the caller holds.
        stage: The stage's name in `stage_graph`, or `fingerprint`.
        on_line: Receives each line of the stage's output. By default the stage shares this
            process's output.
    """
    clear_failures(workspace)
    receiver, sender = Pipe(duplex=False)
    with receiver:
        with sender, sigint_blocked():
            process = subprocess.Popen(
                [sys.executable, "-Pm", dvc_repro.__name__, stage, str(sender.fileno())],
                cwd=workspace.root,
                env=_stage_environment(is_piped=bool(on_line)),
                pass_fds=[sender.fileno()],
                stdout=subprocess.PIPE if on_line else None,
                stderr=subprocess.STDOUT if on_line else None,
            )
        outcome = _wait_for_outcome(process, receiver, on_line)
    if outcome is None:
        raise TransientError(f"DVC ended unexpectedly while it ran the {stage} stage.")
    if isinstance(outcome, ChildProcessError):
        if recorded := stage_failure(workspace):
            raise recorded
        if stage in (FINGERPRINT, *stage_names()):
            raise TransientError(f"The {stage} stage was killed, perhaps for want of memory.")
        raise TrimtabError(f"The {stage} stage {outcome}.")
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def _stage_environment(is_piped: bool) -> dict[str, str]:
    # `dvc.yaml` calls `trimtab`, and must get this one even if its environment is not active.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    piped = {WRITE_EVENTS: "1", "PYTHONUNBUFFERED": "1"} if is_piped else {}
    return os.environ | {"PATH": path, OWNER_PID: str(os.getpid())} | piped


def _wait_for_outcome(
    process: subprocess.Popen[bytes], conn: Connection, on_line: Callable[[str], None] | None
) -> bool | BaseException | None:
    """Returns what `dvc_repro` sends, or None if it ends without sending anything."""
    reader = threading.Thread(
        target=copy_context().run, args=(_read_lines, process.stdout, on_line), daemon=True
    )
    reader.start()
    try:
        while not conn.poll(_POLL_SECONDS):  # Another thread may be the one that gets a signal.
            pass
        outcome: bool | BaseException = conn.recv()
        return outcome
    except EOFError:
        return None
    finally:
        try:
            # After Ctrl-C, which the stage gets too, this gives it time to close its records.
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_CLOSE)
        finally:
            process.kill()
            process.wait()
        reader.join(_SECONDS_TO_CLOSE)  # A process that the stage left behind may keep the pipe.


def _read_lines(pipe: IO[bytes] | None, on_line: Callable[[str], None] | None) -> None:
    if pipe and on_line:
        with pipe:
            for line in pipe:
                on_line(line.decode(errors="replace").removesuffix("\n"))


def needs_push(workspace: Workspace) -> bool:
    """Returns whether there is a default remote that has not been sent the locked outputs."""
    wanted, record = _push_key(workspace), workspace.state / "pushed.json"
    return wanted is not None and not (record.exists() and read_json(record)["key"] == wanted)


def push(workspace: Workspace) -> int:
    """Runs `dvc push`, and returns the number of files that were sent."""
    with open_repo(workspace) as repo:
        try:
            count: int = repo.push()
        except Exception as error:  # Each kind of remote raises its own exceptions.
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
        if not Path(cache.path).resolve().is_relative_to(workspace.root.resolve()):
            print(
                "DVC's cache lies outside this workspace and may be shared, so it is not pruned.",
                file=sys.stderr,
            )
            return
        used = repo.used_objs(all_branches=True, all_tags=True).values()
        wanted = wanted | {each.value for hashes in used for each in hashes}
        unused = _with_contents(cache, unwanted) - _with_contents(cache, wanted)
        # Folder listings go last, so that their files can still be found after a crash.
        for md5 in sorted(unused, key=lambda md5: md5.endswith(".dir")):
            Path(cache.oid_to_path(md5)).unlink(missing_ok=True)


def _with_contents(cache: Any, hashes: Iterable[str]) -> set[str]:
    found = set(hashes)
    for md5 in [each for each in found if each.endswith(".dir")]:
        with suppress(FileNotFoundError):
            found |= {file["md5"] for file in json.loads(Path(cache.oid_to_path(md5)).read_bytes())}
    return found


def _push_key(workspace: Workspace) -> str | None:
    """Hashes `dvc.lock` and the default remote's address. Returns None without such a remote."""
    with open_repo(workspace) as repo:
        if not (remote := repo.config["core"].get("remote")):
            return None
        url = repo.config["remote"].get(remote, {}).get("url")
    return digest([url, digest_path(workspace.root / "dvc.lock")])
