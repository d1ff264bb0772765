"""The public Prefect tasks, in `trimtab run` and in a user's own flow."""

import json
import sqlite3
import sys
from contextlib import closing

import pytest
from ruamel.yaml import YAML

from helpers import ROOT
from trimtab.callbacks import Callback
from trimtab_flows.stage_output import WRITE_EVENTS, relay, stage_callback
from workspaces import call, make_workspace, prefect_tasks, read

RUN_FLOW = """
import runpy, sys
from pathlib import Path
from trimtab.workspace import Workspace
from trimtab_flows.prefect_server import prefect_api

with prefect_api(Workspace(Path(sys.argv[1]).absolute())):
    runpy.run_path("flow.py")["train"](sys.argv[1])
"""
USERS_FLOW = """
import fcntl, os, pytest
from pathlib import Path
from prefect import flow, task
from ruamel.yaml import YAML
from trimtab import TrimtabError
from trimtab_flows.tasks import dvc_stage, tasks, validate_demos

@task(task_run_name="mine")
def read(path):
    return path.read_text()

@flow
def train(root):
    start = os.getcwd()
    lists = tasks.with_options(retries=0)(root)
    assert lists["data/tasks/train.jsonl"] == Path(start, root, "data/tasks/train.jsonl")
    counted = dvc_stage.submit(root, "count", lists)
    broken = dvc_stage.submit(root, "broken", lists)
    assert read(counted.result()["count.txt"]) == "512\\n"
    with pytest.raises(TrimtabError, match="The broken stage failed .* exited with 3"):
        broken.result()

    params = YAML().load(path := Path(root, "params.yaml"))
    params["tracking"]["episode_text"] = False
    YAML().dump(params, path)
    dvc_stage(root, "private")
    with pytest.raises(TrimtabError, match="out of date: collect[.]"):
        validate_demos(root)
    with Path(root, ".trimtab/run.lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(TrimtabError, match="is busy"):
            tasks(root)
    assert os.getcwd() == start
"""
USERS_STAGES = {
    "count": {
        "cmd": "wc -l < data/tasks/train.jsonl > count.txt && echo Counted them.",
        "deps": ["data/tasks/train.jsonl"],
        "outs": ["count.txt"],
    },
    "broken": {"cmd": "exit 3"},
    "private": {"cmd": "echo A secret reply."},
}


def query(folder, sql):
    with closing(sqlite3.connect(folder / ".trimtab/prefect/prefect.db")) as database:
        return database.execute(sql).fetchall()


def dependencies(folder):
    """The names of the task runs that each one depends on. A name's first run counts."""
    runs = query(folder, "select id, name, task_inputs from task_run order by start_time desc")
    names = {run_id: name for run_id, name, _ in runs}
    return {
        name: {names[each["id"]] for inputs in json.loads(given).values() for each in inputs}
        for _, name, given in runs
    }


def logs(folder):
    return query(folder, "select t.name, message from log join task_run t on t.id = task_run_id")


def run_flow(folder, source):
    """Runs from outside the workspace, with Prefect's usual logging to the terminal."""
    (folder.parent / "flow.py").write_text(source)
    command = [sys.executable, "-c", RUN_FLOW, folder.name]
    return call(folder.parent, *command, PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL="INFO").output


def test_a_users_flow_runs_stages_from_another_folder(tmp_path):
    folder = make_workspace(tmp_path / "my agent@2")
    graph = YAML().load(folder / "dvc.yaml")
    graph["stages"].update(USERS_STAGES)
    YAML().dump(graph, folder / "dvc.yaml")

    output = run_flow(folder, USERS_FLOW)

    recorded = dependencies(folder)
    assert (recorded["count"], recorded["mine"]) == ({"tasks"}, {"count"})
    assert ("broken", "Failed", 1) in prefect_tasks(folder)
    assert ("count", "Counted them.") in logs(folder)
    (summary,) = [text for name, text in logs(folder) if name == "tasks" and "512" in text]
    for line in (summary, "Counted them.", "A secret reply."):
        assert output.count(line) == 1
    assert not [text for _, text in logs(folder) if "secret" in text]


def test_a_run_records_the_graph_of_dvc_yaml_the_logs_and_the_evaluation(trained):
    assert dependencies(trained) == {
        "tasks": set(),
        "collect": {"tasks"},
        "validate_demos": {"tasks", "collect"},
        "sft": {"collect", "validate_demos"},
        "validate_rollouts": {"tasks", "sft"},
        "rl": {"tasks", "sft", "validate_rollouts"},
        "evaluate": {"tasks", "collect", "sft", "rl"},
        "register": {"rl", "evaluate"},
        "gate": {"register"},
        "prune": {"gate"},
    }
    assert any(name == "rl" and "Exported iteration" in text for name, text in logs(trained))
    ((table,),) = query(trained, "select data from artifact where key = 'trimtab-evaluation'")
    assert f"| rl | {read(trained / 'reports/evaluation.json')['rl']['success']:.1%} |" in table


@pytest.mark.slow
def test_the_manuals_flow_finds_a_trained_workspace_up_to_date(copy):
    manual = (ROOT / "docs/operating.md").read_text(encoding="utf-8")
    source = manual.partition("### Your own flow")[2].partition("```python")[2].partition("```")[0]
    earlier = len(prefect_tasks(copy))
    assert "models/rl: Version 1 was judged: the champion." in run_flow(copy, source)
    states = {name: state for name, state, _ in prefect_tasks(copy)[earlier:]}
    assert states["rl"] == states["gate"] == "UpToDate"


class Recorder(Callback):
    def __init__(self):
        self.seen = []

    def on_message(self, text):
        self.seen.append(text)

    def on_progress(self, *progress):
        self.seen.append(progress)


def test_a_stages_events_are_told_apart_from_whatever_else_it_prints(monkeypatch, capsys):
    monkeypatch.setenv(WRITE_EVENTS, "1")
    with stage_callback() as callback:
        print("10%\r100%\n\nno line break", end="", file=sys.stderr)
        callback.on_message("Two\nlines")
        callback.on_progress("RL", 1, 2)
    events, other = Recorder(), Recorder()
    for line in [*capsys.readouterr().err.split("\n")[:-1], '[trimtab event] {"cut']:
        relay(line, events, other)
    assert events.seen == ["Two\nlines", ("RL", 1, 2, "")]
    assert other.seen == ["100%", "", "no line break", '[trimtab event] {"cut']
