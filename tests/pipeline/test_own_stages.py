"""Stages that a user adds to `dvc.yaml`."""

import pytest
from ruamel.yaml import YAML

from trimtab.workspace import Workspace
from trimtab_flows import dvc
from workspaces import NAME, STAGES, call, edit, make_workspace, mlflow_of, prefect_tasks, read


def add_stages(folder, **stages):
    graph = YAML().load(folder / "dvc.yaml")
    graph["stages"].update(stages)
    YAML().dump(graph, folder / "dvc.yaml")


def test_a_stage_runs_first_if_it_has_an_output_and_needs_none_of_ours(tmp_path):
    add_stages(
        folder := make_workspace(tmp_path / "own"),
        convert={"cmd": "true", "deps": ["raw"], "outs": ["logs.jsonl"]},
        export={"cmd": "true", "outs": ["raw"], "always_changed": True},
        quantize={"cmd": "true", "deps": ["models/rl"], "outs": ["small"]},
        upload={"cmd": "true", "deps": ["small"], "outs": ["receipt"]},
        notify={"cmd": "true"},
    )
    first, others = dvc.split_stages(Workspace(folder))
    assert (first, others) == (["export", "convert"], [*STAGES, "quantize", "upload", "notify"])
    assert dvc.split_stages(Workspace(folder), "export") == (["export"], [])


@pytest.mark.slow
def test_a_file_that_a_stage_exports_is_read_in_the_same_run(copy):
    tasks = [task["data"] for task in read(copy / "data/tasks/train.jsonl")]
    (copy / "export.py").write_text(f"import json; json.dump({tasks}, open('new.json', 'w'))")
    command = "python export.py && echo ran >> count"
    add_stages(copy, export={"cmd": command, "outs": ["new.json"], "always_changed": True})
    edit(copy, "env", tasks="new.json")
    edit(copy, "tasks", split_by="id")
    call(copy, "trimtab", "run", "--until", "tasks")
    assert [name for name, _, _ in prefect_tasks(copy)[-2:]] == ["export", "tasks"]
    assert (copy / "count").read_text() == "ran\n"
    assert len(read(copy / "data/tasks/train.jsonl")) < len(tasks)


@pytest.mark.slow
def test_stages_that_always_run_leave_an_idle_run_up_to_date(copy):
    add_stages(copy, notify={"cmd": "echo ran >> count"})
    assert "Nothing has changed since version 1." in call(copy, "trimtab", "run").output
    assert (copy / "count").read_text() == "ran\n"
    assert len(mlflow_of(copy).search_model_versions(f"name = '{NAME}'")) == 1
