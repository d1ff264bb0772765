"""Downloads that resume, and archives that cannot write outside their folder."""

import re
import shutil
import stat
import zipfile
import zlib
from pathlib import Path, PurePosixPath

import httpx
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from trimtab.errors import DataError, TransientError
from trimtab.reporting import SILENT, Reporter

_TRIES = 5
_KILOBYTE = 1024


@retry(
    retry=retry_if_exception_type(TransientError),
    stop=stop_after_attempt(_TRIES),
    wait=wait_exponential(0.25),
    reraise=True,
)
def download(url: str, target: Path, reporter: Reporter = SILENT) -> None:
    """`target` appears only when it is whole. Until then its bytes lie beside it."""
    if target.exists():
        return
    part, stamp = (target.with_name(f"{target.name}.{suffix}") for suffix in ("part", "stamp"))
    headers = {"Accept-Encoding": "identity"}
    if part.exists() and stamp.exists():
        # If the file has changed since, the server sends all of it.
        headers |= {"Range": f"bytes={part.stat().st_size}-", "If-Range": stamp.read_text()}
    try:
        with httpx.stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as answer:
            _check(answer, url, part)
            if answer.status_code != httpx.codes.PARTIAL_CONTENT:
                _start_over(answer, part, stamp)
            _append(answer, part, target.name, reporter)
    except httpx.HTTPError as error:
        raise TransientError(f"The download of {url} broke off: {error}. Run it again.") from error
    part.replace(target)


def _check(answer: httpx.Response, url: str, part: Path) -> None:
    status = answer.status_code
    starts_at = re.match(r"bytes (\d+)-", answer.headers.get("Content-Range", ""))
    is_misplaced = status == httpx.codes.PARTIAL_CONTENT and not (
        starts_at and part.exists() and int(starts_at[1]) == part.stat().st_size
    )
    if status == httpx.codes.REQUESTED_RANGE_NOT_SATISFIABLE or is_misplaced:
        part.unlink(missing_ok=True)
        raise TransientError(f"{url} cannot go on from where it was. Run it again.")
    if not answer.is_success:
        is_busy = status == httpx.codes.TOO_MANY_REQUESTS or answer.is_server_error
        raise (TransientError if is_busy else DataError)(f"{url} answered {status}.")
    if answer.headers.get("Content-Type", "").startswith("text/html"):
        raise DataError(f"{url} sent a web page in place of the file, perhaps for a quota.")


def _start_over(answer: httpx.Response, part: Path, stamp: Path) -> None:
    part.write_bytes(b"")
    stamp.unlink(missing_ok=True)
    if version := answer.headers.get("ETag") or answer.headers.get("Last-Modified"):
        stamp.write_text(version)


def _append(answer: httpx.Response, part: Path, label: str, reporter: Reporter) -> None:
    with part.open("ab") as file:
        total = file.tell() + int(answer.headers.get("Content-Length", 0))
        for chunk in answer.iter_bytes():
            file.write(chunk)
            if _KILOBYTE <= file.tell() <= total:
                reporter.progress(f"{label} (KB)", file.tell() // _KILOBYTE, total // _KILOBYTE)


def unpack(archive: Path, folder: Path) -> None:
    try:
        with zipfile.ZipFile(archive) as zipped:
            for member in zipped.infolist():
                path = PurePosixPath(member.filename.replace("\\", "/"))
                if (
                    path.is_absolute()
                    or ".." in path.parts
                    or stat.S_ISLNK(member.external_attr >> 16)
                ):
                    raise DataError(f"{archive.name} holds a link or an outside path: {path}")
            size = sum(member.file_size for member in zipped.infolist())
            if size > shutil.disk_usage(folder).free:
                raise DataError(f"{archive.name} unpacks to {size >> 20} MB, more than is free.")
            zipped.extractall(folder)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        archive.unlink()
        raise DataError(f"{archive.name} was damaged ({error}). Run it again.") from error
