"""Stages of several processes, through the real commands."""

import shlex
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from helpers import is_gone
from trimtab.tracking.group_samples import read_sample
from workspaces import (
    SMALL,
    call,
    edit,
    make_workspace,
    mlflow_of,
    read,
    refusal,
    refusal_here,
    run_stages,
    runs_of,
    started,
    wait_for,
    wait_for_checkpoint,
)

pytestmark = pytest.mark.slow
ISOLATED = ["unshare", "--map-root-user", "--net"]


@pytest.fixture(scope="module")
def cloned(tmp_path_factory):
    folder = make_workspace(
        tmp_path_factory.mktemp("jobs") / "cloned",
        sft=SMALL["sft"] | {"processes": 2},
        rl=SMALL["rl"] | {"processes": 2},
        compute={"zero": 2},
    )
    run_stages(folder, "tasks", "collect", "validate_demos")
    call(folder, "trimtab", "stage", "sft")
    run_stages(folder, "validate_rollouts")
    return folder


@pytest.fixture
def folder(cloned, tmp_path):
    return shutil.copytree(cloned, tmp_path / "copy")


def ranks_of(process):
    children = [each for each in process.children(recursive=True) if not is_gone(each.pid)]
    return [each for each in children if "-Pm" in each.cmdline()[1:2]]


def test_a_killed_rank_ends_the_job_and_the_rerun_resumes_and_learns(folder):
    with started(folder, "trimtab", "stage", "rl") as stage:
        wait_for_checkpoint(stage, folder, "rl", 4)
        ranks = ranks_of(stage)
        sockets = [each for rank in ranks for each in rank.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {
            "127.0.0.1"
        }
        next(rank for rank in ranks if rank.environ()["RANK"] == "1").kill()
        assert stage.wait(60) == 1
    assert [is_gone(rank.pid) for rank in ranks] == [True, True]
    told = (folder.parent / "log.txt").read_text()
    assert "A process of the rl stage died" in told
    assert "Traceback" not in told
    before = read(folder / "reports/rl.jsonl")

    edit(folder, "rl", processes=1)
    assert "begun with rl.processes: 2" in refusal_here(folder, "stage", "rl")
    edit(folder, "rl", processes=2)
    assert "Resuming RL after iteration" in call(folder, "trimtab", "stage", "rl").output
    records = read(folder / "reports/rl.jsonl")
    assert records[:4] == before[:4]
    assert [each["iteration"] for each in records] == list(range(1, len(records) + 1))
    assert len(runs_of(mlflow_of(folder), "rl")) == 1
    samples = folder / ".trimtab/groups"
    assert all(read_sample(samples, record)[0].advantage is not None for record in records)
    assert len(list(samples.iterdir())) == len(records)
    run_stages(folder, "evaluate")
    assert read(folder / "reports/evaluation.json")["rl_vs_sft"]["low"] > 0


def test_the_ranks_end_with_a_stage_that_is_killed(folder):
    with started(folder, "trimtab", "stage", "rl") as stage:
        wait_for_checkpoint(stage, folder, "rl", 1)
        children = stage.children(recursive=True)
        stage.kill()
        wait_for(lambda: all(is_gone(each.pid) for each in children), seconds=60)
    assert not (folder / "models/rl").exists()


def test_an_error_on_the_ranks_is_told_once(folder):
    edit(folder, "rl", lora={"targets": ["q_prj"]})
    assert refusal(folder, "trimtab", "stage", "rl").count("no linear layer is named") == 1


def test_two_machines_train_together_and_play_what_one_process_plays(folder):
    probe = [*ISOLATED, "sh", "-c", "PATH=$PATH:/usr/sbin ip link add v0 type veth peer name v1"]
    if subprocess.run(probe).returncode:
        pytest.skip("this machine allows no network namespaces with a veth pair")
    edit(folder, "rl", processes=1, iterations=2, lora={"rank": 4})
    edit(folder, "compute", zero=3)
    alone = shutil.copytree(folder, folder.with_name("alone"))
    run_stages(alone, "rl")

    script = Path(__file__).with_name("two_machines.sh")
    edit(folder, "launch", rl=shlex.join([*ISOLATED, "sh", str(script)]))
    call(folder, "trimtab", "stage", "rl")
    (run,) = runs_of(mlflow_of(folder), "rl")
    assert run.data.tags["trimtab.processes"] == "2"
    (first, last), (expected, _) = (read(each / "reports/rl.jsonl") for each in (folder, alone))
    for key in ("success", "tokens_sampled", "validation_success", "loss", "grad_norm"):
        assert first[key] == pytest.approx(expected[key], rel=1e-3), key
    assert last["sampler_gap"] < 1e-3 < last["kl_reference"] * 100
    assert (folder / "models/rl/model.safetensors").exists()
