"""A stage that is forked for its command behaves as the command's own process would."""

import os
import sys

import pytest
import torch

from helpers import is_gone
from workspaces import edit, stage_at_work, started, wait_for, wait_for_checkpoint

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        sys.platform != "linux" or torch.accelerator.is_available(), reason="no fork"
    ),
]


def test_a_fork_ends_with_its_command_and_with_its_server_and_the_run_goes_on(copy):
    edit(copy, "rl", iterations=16)
    with started(copy, "trimtab", "run", "--until", "rl") as run:
        wait_for_checkpoint(run, copy, "rl", 2)
        first = stage_at_work(copy)
        server, family = first.parent(), run.children(recursive=True)
        (command,) = [each for each in family if each.cmdline()[-2:] == ["stage", "rl"]]
        command.kill()
        wait_for(lambda: is_gone(first.pid), seconds=2)

        wait_for_checkpoint(run, copy, "rl", 8)
        assert stage_at_work(copy).parent() == server
        server.kill()
        assert run.wait() == 0
    log = (copy.parent / "log.txt").read_text()
    assert log.count("Resuming RL") == 2
    assert "Traceback" not in log


def test_what_the_user_puts_around_a_command_holds_for_its_stage(copy):
    graph = copy / "dvc.yaml"
    graph.write_text(graph.read_text().replace("trimtab stage rl", "nice -n 3 trimtab stage rl"))
    with started(copy, "trimtab", "run") as run:
        wait_for_checkpoint(run, copy, "rl", 1)
        assert stage_at_work(copy).nice() == min(os.nice(0) + 3, 19)
