"""Downloads the benchmarks' data from where their makers publish it."""

import re
import shutil
import stat
import zipfile
import zlib
from pathlib import Path, PurePosixPath

import httpx
from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_exponential

from trimtab.callbacks import NO_CALLBACK, Callback
from trimtab.envs import sql as geoquery
from trimtab.errors import DataError, SettingsError, TransientError
from trimtab.utils.files import atomic_write, remove
from trimtab.utils.hashing import digest
from trimtab.utils.locks import hold_lock
from trimtab.utils.settings import suggest

_TRIES = 5
_KILOBYTE = 1024


@retry(
    retry=retry_if_exception_type(TransientError),
    stop=stop_after_attempt(_TRIES),
    wait=wait_exponential(0.25),
    reraise=True,
)
def download(url: str, target: Path, callback: Callback = NO_CALLBACK) -> None:
    """Downloads a file, resuming an earlier attempt. `target` appears only when it is whole."""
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
            _append(answer, part, target.name, callback)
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
        raise TransientError(f"{url} cannot resume this download. Run it again.")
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


def _append(answer: httpx.Response, part: Path, label: str, callback: Callback) -> None:
    with part.open("ab") as file:
        total = file.tell() + int(answer.headers.get("Content-Length", 0))
        for chunk in answer.iter_bytes():
            file.write(chunk)
            if _KILOBYTE <= file.tell() <= total:
                callback.on_progress(f"{label} (KB)", file.tell() // _KILOBYTE, total // _KILOBYTE)


def unpack(archive: Path, folder: Path) -> None:
    """Extracts a zip archive, and refuses one that would write outside the folder."""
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


_ALFWORLD = "https://github.com/alfworld/alfworld/releases/download"
_GITHUB = "https://raw.githubusercontent.com"
_DRIVE = "https://drive.usercontent.google.com/download?export=download&confirm=t&id="
_WEBSHOP = f"{_GITHUB}/princeton-nlp/WebShop/64fa2a5c15c7"
_GSM8K = f"{_GITHUB}/openai/grade-school-math/3101c7d50724/grade_school_math/data"
_MATH = f"{_GITHUB}/WillDreamer/ARL-Arena/a25a2a229c85/recipe/math_agent/dataset/simplelr_math_35"
_GEOQUERY = f"{_GITHUB}/jkkummerfeld/text2sql-data/5050bad2309a/data"
_BOTH_SHOPS = {
    "items_human_ins.json": f"{_DRIVE}14Kb5SPBk_jfdLZ_CDBNitW98QLDlKR5O",
    "normalize.py": f"{_WEBSHOP}/web_agent_site/engine/normalize.py",
}

DATASETS = {
    "alfworld": {
        "json_2.1.1_json.zip": f"{_ALFWORLD}/0.2.2/json_2.1.1_json.zip",
        "json_2.1.1_pddl.zip": f"{_ALFWORLD}/0.2.2/json_2.1.1_pddl.zip",
        "json_2.1.2_tw-pddl.zip": f"{_ALFWORLD}/0.4.0/json_2.1.2_tw-pddl.zip",
    },
    "webshop": {
        "items_shuffle_1000.json": f"{_DRIVE}1EgHdxQ_YxqIQlvvq5iKlCrkEKR6-j0Ib",
        "items_ins_v2_1000.json": f"{_DRIVE}1IduG0xl544V_A_jv3tHXC0kyFi7PnyBu",
        **_BOTH_SHOPS,
    },
    "webshop-full": {
        "items_shuffle.json": f"{_DRIVE}1A2whVgOO0euk5O13n2iYDM0bQRkkRduB",
        "items_ins_v2.json": f"{_DRIVE}1s2j6NgHljiZzQNL3veZaAiyW_qDEgBNi",
        **_BOTH_SHOPS,
    },
    "geoquery": {
        geoquery.DATABASE: f"{_GEOQUERY}/{geoquery.DATABASE}",
        **{name: f"{_GEOQUERY}/original/{name}" for name in geoquery.QUESTIONS.values()},
    },
    "gsm8k": {name: f"{_GSM8K}/{name}" for name in ("train.jsonl", "test.jsonl")},
    "math": {
        name: f"{_MATH}/{name}" for name in ("train_new.parquet", "aime.parquet", "aime25.parquet")
    },
}


def files_of(name: str) -> dict[str, str]:
    """Returns the address of each file of a dataset."""
    if name not in DATASETS:
        raise SettingsError(f"There is no dataset '{name}'. {suggest(name, [*DATASETS])}")
    return DATASETS[name]


def missing_files(name: str, folder: Path) -> list[str]:
    """Returns the files of a dataset that must be downloaded to fill `folder`."""
    files = list(files_of(name))
    if name == "geoquery":
        return [file for file in files if not (folder / file).is_file()]
    # The others may be unpacked or compressed, so the user's own copy has other file names.
    return [] if folder.exists() and any(folder.iterdir()) else files


def fetch(
    name: str,
    folder: Path,
    scratch: Path,
    mirror: str | None = None,
    callback: Callback = NO_CALLBACK,
) -> None:
    """Downloads the files that a dataset's folder lacks. They appear only once all have arrived.

    Args:
        name: A key of `DATASETS`.
        folder: Where the dataset belongs.
        scratch: Where unfinished downloads are kept, so that they can resume.
        mirror: A server that has the same files in one folder.
        callback: Receives the progress.
    """
    urls = {
        file: f"{mirror.rstrip('/')}/{file}" if mirror else files_of(name)[file]
        for file in missing_files(name, folder)
    }
    arrived = scratch / f"{name}-{digest(urls)}"
    with hold_lock(scratch / f"{name}.lock", f"The download of {name}"):
        arrived.mkdir(exist_ok=True)
        for file, url in urls.items():
            download(url, arrived / file, callback)
        if folder.exists() and any(folder.iterdir()):
            for file in urls:
                with atomic_write(folder / file) as draft:
                    shutil.copy(arrived / file, draft)
        else:
            with atomic_write(folder) as draft:
                draft.mkdir()
                for file in urls:
                    (unpack if file.endswith(".zip") else shutil.copy)(arrived / file, draft)
        remove(arrived)
