"""Tests the sandbox against files and a server that the test sets up outside it."""

import os

import pytest

from helpers import ROOT, make_env, needs_bwrap, rollouts_for, scripted
from servers import serving
from trimtab.chat.settings import PromptSettings
from trimtab.envs.maths.bubblewrap import Bubblewrap
from trimtab.envs.maths.problems import read_problem
from trimtab.envs.maths.sandbox import Limits
from trimtab.errors import EpisodeError, SettingsError
from trimtab.utils.settings import Endpoint


def run(code, seconds=30):
    needs_bwrap()
    return Bubblewrap(Limits(seconds, 512)).run(code)


def test_libraries_threads_and_scratch_files_work_and_nothing_is_kept():
    code = """
import numpy, os, threading
thread = threading.Thread(target=print, args=[numpy.arange(4).sum(), os.path.exists("note"), "π"])
thread.start(), thread.join(), open("note", "w")
"""
    assert run(code).stdout == run(code).stdout == "6 False π\n"


def test_files_variables_and_servers_outside_are_out_of_reach(tmp_path, monkeypatch):
    (tmp_path / "secret").write_text("hush")
    monkeypatch.setenv("MY_KEY", "hush")
    for path in (tmp_path / "secret", ROOT / "params.yaml"):
        assert "FileNotFoundError" in run(f"open({str(path)!r})").stderr
    assert "Read-only" in run("import numpy; open(numpy.__path__[0] + '/new', 'w')").stderr
    assert "hush" not in run("import os; print(os.environ)").stdout
    with serving(lambda _: {}) as server:
        assert "refused" in run(f"from urllib.request import *; urlopen({server.url!r})").stderr
        assert server.requests == []


@pytest.mark.parametrize(
    ("code", "error"),
    [
        ("bytearray(600 << 20)", "MemoryError"),
        ("while True: print('x' * 999)", "File too large"),
        ("for n in range(99): open(str(n), 'wb').write(bytes(1 << 20))", "No space left"),
        ("import os; os.fork()", "OSError"),
    ],
)
def test_memory_output_disk_and_processes_are_limited(code, error):
    result = run(code)
    assert error in result.stderr
    assert len(result.stdout) <= 1 << 20


def test_time_is_limited():
    assert run("import time; time.sleep(600)", seconds=2).timed_out


def test_a_missing_sandbox_is_a_settings_error_and_a_broken_one_an_episode_error(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SettingsError, match=r"not on the PATH. Install bubblewrap"):
        make_env(name="math").prepare()
    (tmp_path / "bwrap").write_text("#!/bin/sh\necho no user namespaces >&2; exit 1")
    os.chmod(tmp_path / "bwrap", 0o755)  # noqa: PTH101
    with pytest.raises(EpisodeError, match="no user namespaces"):
        Bubblewrap(Limits(5, 512)).run("1")


def finished(stdout, status="Finished"):
    return {"status": "Success", "run_result": {"status": status, "stdout": stdout, "stderr": None}}


@pytest.mark.parametrize(
    ("answer", "outcome"),
    [
        (finished("\\boxed{42}\n"), "won"),
        (finished(None, "TimeLimitExceeded") | {"status": "Failed"}, "lost"),
        (finished("", "Error"), "excluded"),
        ({"status": "SandboxError", "message": "full", "run_result": None}, "excluded"),
        ((502, {}), "excluded"),
    ],
)
def test_a_sandbox_fusion_fault_is_not_a_wrong_answer(answer, outcome):
    answers = iter([finished("\\boxed{0.5}"), answer])
    with serving(lambda _: next(answers)) as server:
        rollouts = rollouts_for(
            {"name": "math", "sandbox": "sandbox_fusion", "seconds": 3},
            PromptSettings(format="code"),
            endpoints={"sandbox": Endpoint(url=server.url, retries=0)},
            max_turns=1,
            max_error_share=1,
        )
        task = read_problem({"problem": "What is 6 times 7?", "answer": "42"})
        episode = rollouts.rollout_one(scripted("```\nfinal_answer(42)\n```"), task, 0)
    assert ("excluded" if episode.error else "won" if episode.success else "lost") == outcome
    sent = server.requests[-1]
    assert (sent.path, sent.body["language"], sent.body["run_timeout"]) == (
        "/run_code",
        "python",
        3,
    )
