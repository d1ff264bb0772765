"""Ctrl-C at the moments when Python would print a traceback, lose it or be slow to end."""

import signal
import subprocess
import threading

import pytest

from trimtab.utils.http import Client
from trimtab.utils.settings import Endpoint
from workspaces import call, environment

CTRL_C = "os.kill(os.getpid(), signal.SIGINT)"
# Each is the source of a module that a command imports, and whose `work` it then calls.
MOMENTS = {
    "in an import that hides errors": f"try:\n {CTRL_C}; time.sleep(0.1)\nexcept: pass",
    "in an import that never ends": f"{CTRL_C}; time.sleep(600)",
    "in a finalizer": f"class A:\n def __del__(self): {CTRL_C}; time.sleep(0.1)\nwork = A",
    "turned into another error": f"def work():\n try: {CTRL_C}; time.sleep(9)\n finally: 1 / 0",
    "again while Python exits": (
        f"import atexit\natexit.register(lambda: ({CTRL_C}, time.sleep(600)))\ndef work(): {CTRL_C}"
    ),
}
PROGRAM = """
import sys, time, trimtab_flows.cli as cli
assert "trimtab" not in sys.modules and "argparse" not in sys.modules
def command(words):
    import moment
    moment.work()
    time.sleep(600)
cli._run_command = command
sys.exit(cli.main())
"""


@pytest.mark.parametrize("moment", MOMENTS)
def test_ctrl_c_ends_a_command_with_one_line(tmp_path, moment):
    (tmp_path / "moment.py").write_text(f"import os, signal, time\nwork = int\n{MOMENTS[moment]}")
    done = subprocess.run(
        ["python", "-c", PROGRAM, "run"],
        cwd=tmp_path,
        env=environment(),
        capture_output=True,
        text=True,
        timeout=60,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert done.stderr == "Interrupted. The same command resumes from the last checkpoint.\n"
    assert done.returncode == 130


def test_init_finishes_once_it_has_begun_to_write(tmp_path):
    program = (
        "import os, signal, sys, trimtab_flows.cli as cli, trimtab_flows.cli.init as init\n"
        f"init.ignore_outputs = lambda _: {CTRL_C}\nsys.exit(cli.main())"
    )
    assert "trimtab run" in call(tmp_path, "python", "-c", program, "init", "new").stdout
    assert (tmp_path / "new/params.yaml").exists()


def test_ctrl_c_does_not_wait_for_an_endpoints_calls():
    started, released, answered = threading.Event(), threading.Event(), []

    def ask(item):
        if item == "interrupted":
            started.wait()
            raise KeyboardInterrupt
        started.set()
        answered.append(released.wait(30))

    with pytest.raises(KeyboardInterrupt):
        Client("judge", Endpoint(url="http://127.0.0.1:1")).map(ask, ["interrupted", "slow"])
    assert not answered
    released.set()
