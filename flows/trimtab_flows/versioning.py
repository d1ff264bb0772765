"""DVC's remote and cache: pushing a run's data, fetching a version's, and letting go of it."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from dvc.exceptions import CheckoutError

from trimtab.errors import DataError, TransientError, TrimtabError
from trimtab.files import read_json, write_json
from trimtab.hashing import digest, digest_path
from trimtab.workspace import Workspace
from trimtab_flows.repro import open_repo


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
