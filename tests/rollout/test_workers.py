"""Environments that raise, hang, die, leak and dawdle."""

import gc
import os
import subprocess
import sys

import psutil
import pytest

from helpers import PROMPT, ROOT, always, is_gone, make_policy, rollouts_for, tagged
from trimtab.episodes import StopReason, Task, episodes_of
from trimtab.errors import TrimtabError
from trimtab.rollout.actors import local_actor
from trimtab.rollout.settings import WorkerSettings
from trimtab.rollout.source import FunctionActor
from workspaces import wait_for

GO = always(tagged("go"))


def faulty(max_error_share=0.5, **workers):
    env = {"name": f"{ROOT}/tests/faulty.py:Faulty"}
    return rollouts_for(env, PROMPT, WorkerSettings(**workers), max_error_share=max_error_share)


@pytest.mark.parametrize("moment", ["reset", "step", "close"])
def test_every_fault_costs_its_own_episode_and_no_other(moment):
    faults = {
        "raises": "RuntimeError: it broke (faulty.py, line",
        "exits": "SystemExit: 3",
        "hangs": "no answer in 3 s (workers.timeout)",
        "dies": "process died (Killed)",
        "swells": "more than 100 MB (workers.memory_mb)",
    }
    tasks = [Task.of(**{"fault": fault, "in": moment}) for fault in faults]
    sound = [Task.of(name=number) for number in range(6)]
    rollouts = faulty(timeout=3, memory_mb=100)
    groups = rollouts.rollout(GO, tasks + sound, 1, 0)
    for group, message in zip(groups, faults.values(), strict=False):
        assert group.episodes == ()
        assert group.errors[0].stop_reason is StopReason.ERROR
        assert message in group.errors[0].error
    assert groups[len(faults) :] == rollouts.rollout(GO, sound, 1, 0)
    assert [episode.success for episode in episodes_of(groups)] == [True] * 6


def test_too_many_faults_stop_the_run_without_waiting_for_the_rest(tmp_path):
    pids = tmp_path / "pids"
    hanging = Task.of(**{"fault": "hangs", "in": "reset", "pids": str(pids)})

    @FunctionActor
    def once_it_hangs(requests):
        wait_for(lambda: pids.exists() and pids.read_text())
        return GO(requests)

    rollouts = faulty(0.1, timeout=600, patience=0.1)
    with pytest.raises(TrimtabError, match=r"1 of 2 episodes ended in an error.*process died"):
        rollouts.rollout(once_it_hangs, [hanging, Task.of(fault="dies")], 1, 0)
    wait_for(lambda: all(is_gone(int(pid)) for pid in pids.read_text().split()[1:]), 10)
    assert rollouts.rollout_one(GO, Task.of(), 0).success


def test_a_slow_episode_does_not_hold_up_the_others(tmp_path):
    gate = tmp_path / "gate"

    @FunctionActor
    def opening_the_gate_at_the_others_last_turn(requests):
        if any(request.messages[-1]["content"] == "quick 2" for request in requests):
            gate.touch()
        return GO(requests)

    tasks = [Task.of(fault="waits", until=str(gate)), Task.of(name="quick")]
    rollouts = faulty(0, timeout=20, patience=0.05)
    groups = rollouts.rollout(opening_the_gate_at_the_others_last_turn, tasks, 2, 0)
    assert [episode.success for episode in episodes_of(groups)] == [True] * 4


def test_what_an_episode_leaks_goes_with_it():
    rollouts, me = faulty(0), psutil.Process()
    rollouts.rollout_one(GO, Task.of(), 0)
    gc.collect()
    family, files = me.children(recursive=True), me.num_fds()
    before = sum(each.memory_info().rss for each in family)
    for seed in range(10):
        (group,) = rollouts.rollout(GO, [Task.of(fault="leaks")], 4, seed)
        assert group.returns == [1 + 2 + 3] * 4
    assert (me.children(recursive=True), me.num_fds()) == (family, files)
    assert sum(each.memory_info().rss for each in family) - before < 5 << 20


def test_no_worker_outlives_a_run_that_is_killed(tmp_path):
    pids = tmp_path / "pids"
    script = f"""
from trimtab import Task
from trimtab.envs.registry import EnvFactory
from trimtab.chat.settings import PromptSettings
from trimtab.rollout.scheduler import Rollouts
from trimtab.rollout.settings import RolloutSettings
from trimtab.rollout.source import FunctionActor
env = EnvFactory({{"name": "faulty.py:Faulty"}})
task = Task.of(**{{"fault": "hangs", "in": "reset", "pids": {str(pids)!r}}})
Rollouts(env, PromptSettings(), RolloutSettings()).rollout(FunctionActor(None), [task], 1, 0)
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT / "tests") as run:
        wait_for(lambda: pids.exists() and pids.read_text(), 60)
        os.kill(run.pid, 9)
    wait_for(lambda: all(is_gone(int(pid)) for pid in pids.read_text().split()), 10)


def test_results_do_not_depend_on_the_workers():
    policy, tasks = make_policy(), [Task.of(name=number) for number in range(3)]

    def replies(**workers):
        rollouts = faulty(**workers)
        groups = rollouts.rollout(local_actor(policy, rollouts.limits, 1.0), tasks, 2, 0)
        return [[turn.reply for turn in episode.turns] for episode in episodes_of(groups)]

    assert replies(enabled=False) == replies() == replies(episodes=2, calls=1)
