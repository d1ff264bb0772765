"""Makes a killed and a finished workspace with the first release, which must be on the path.

DVC decides and records everything as usual, but runs the stages in this process to save imports.
Usage: python first_release_run.py WORKSPACE KILLED_COPY
"""

import os
import shutil
import signal
import sys
from pathlib import Path

import dvc.stage.run
from dvc.repo import Repo
from trimtab.operations.lineage import publish

import trimtab.stages.rl  # noqa: F401  Imported once, before the fork.
from trimtab.settings import load_settings
from trimtab.stages.runner import run_stage
from trimtab.training.checkpoints import Checkpoints
from trimtab.workspace import Workspace

os.chdir(sys.argv[1])
workspace, save = Workspace.current(), Checkpoints.save
dvc.stage.run._run = lambda _shell, command, **_: run_stage(command.split()[-1], workspace)


def save_and_die(self, step, *rest):
    save(self, step, *rest)
    if self.folder.name.startswith("rl-") and step == 2:
        os.kill(os.getpid(), signal.SIGKILL)


if not os.fork():
    Checkpoints.save = save_and_die
    Repo().reproduce()
    sys.exit("RL was not killed.")
assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
shutil.copytree(Path.cwd(), sys.argv[2])
Repo().reproduce()

publish(workspace, load_settings(workspace.params))
