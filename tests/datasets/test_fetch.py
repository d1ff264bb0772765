"""Tests `trimtab data fetch` against a local server."""

import io
import random
import zipfile

import pytest

from servers import serving
from trimtab.datasets.downloads import DATASETS, download, fetch
from trimtab.errors import DataError, TransientError
from workspaces import call, make_workspace, refusal

CONTENT = random.Random(0).randbytes(300_000)


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(download.retry, "sleep", lambda _: None)


def zipped(name, content="game"):
    with io.BytesIO() as buffer:
        with zipfile.ZipFile(buffer, "w") as archive:
            archive.writestr(name, content)
        return buffer.getvalue()


def dropping_after(count, content=CONTENT, version='"1"'):
    def answer(request):
        asked = request.headers["Range"] if request.headers["If-Range"] == version else None
        start = int(asked[6:-1]) if asked else 0
        headers = {"ETag": version, "Content-Length": len(content) - start}
        headers["Content-Range"] = f"bytes {start}-{len(content) - 1}/{len(content)}"
        return 206 if asked else 200, content[start : start + count], headers

    return answer


@pytest.mark.parametrize("has_changed", [False, True])
def test_an_interrupted_download_resumes_unless_the_file_has_changed(tmp_path, has_changed):
    target = tmp_path / "file"
    with (
        serving(dropping_after(20_000)) as server,
        pytest.raises(TransientError, match="broke off"),
    ):
        download(server.url, target)
    assert not target.exists()
    content, version = (CONTENT[::-1], '"2"') if has_changed else (CONTENT, '"1"')
    with serving(dropping_after(10**6, content, version)) as server:
        download(server.url, target)
    assert [request.headers["Range"] for request in server.requests] == ["bytes=100000-"]
    assert target.read_bytes() == content


def link():
    member = zipfile.ZipInfo("link")
    member.external_attr = 0o120777 << 16
    return member


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (zipped("../outside"), "outside path"),
        (zipped("/outside"), "outside path"),
        (zipped(link(), ".."), "a link"),
        (zipped("a").replace(b"game", b"gone"), "damaged"),
        ((200, b"<html>", {"Content-Type": "text/html"}), "web page"),
        ((404, b""), "answered 404"),
    ],
    ids=range(6),
)
def test_a_bad_archive_leaves_nothing_behind(tmp_path, answer, message):
    with serving(lambda _: answer) as server, pytest.raises(DataError, match=message):
        fetch("alfworld", tmp_path / "data/alfworld", tmp_path / "scratch", server.url)
    assert not list(tmp_path.glob("data/*"))


def test_the_archives_unpack_together_into_a_folder_that_dvc_tracks(tmp_path):
    folder = make_workspace(tmp_path / "new")
    with serving(lambda request: zipped(f"json_2.1.1{request.path}.txt")) as server:
        for _ in range(2):
            call(folder, "trimtab", "data", "fetch", "alfworld", "--mirror", server.url)
        assert len(server.requests) == 3
        mirror = ["--mirror", server.url]
        assert "Did you mean 'gsm8k'" in refusal(folder, "trimtab", "data", "fetch", "gsm", *mirror)
        assert "inside" in refusal(
            folder, "trimtab", "data", "fetch", "math", "--to", "..", *mirror
        )
    assert {path.stem for path in folder.glob("data/alfworld/json_2.1.1/*")} == {
        *DATASETS["alfworld"]
    }
    assert "nfiles: 3" in (folder / "data/alfworld.dvc").read_text()
