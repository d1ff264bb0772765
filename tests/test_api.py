"""`trimtab.train` and `trimtab.evaluate`, as a script uses them."""

import json
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from functools import partial

import pytest

import trimtab
from helpers import ROOT
from trimtab.settings import dump_yaml
from trimtab.utils.callables import to_reference
from workspaces import STAGES, outputs, read, run_stages

BEFORE = """
import json, os, signal, sys
import trimtab.utils.runtime
trimtab.utils.runtime.keep_freed_memory = None
handlers = lambda: [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
state_before = handlers(), os.getcwd()
"""
AFTER = """
assert (handlers(), os.getcwd()) == state_before
assert not {"git", "dvc", "prefect", "mlflow"} & set(sys.modules)
del settings["rewards"]
again = trimtab.evaluate(result.model, settings, env=LastDigit)
assert result.evaluation["rl"].items() <= again.items()
settings["rl"]["loss"]["name"] = "own.py:reinforce"
json.dump(settings | {"env": {"name": "own.py:LastDigit"}}, open("settings.json", "w"))
"""
SMALL = {
    "model": {"name": "scratch", "scratch": {"layers": 1, "width": 32}},
    "env": {"name": "frozenlake", "size": 3},
    "prompt": {"history": 0, "system": "Lake"},
    "rollout": {"max_turns": 3, "max_reply_tokens": 8},
    "tasks": {"train": 32, "validation": 8, "test": 8},
    "collect": {"source": "expert", "attempts": 1},
    "sft": {"engine": "torch", "learning_rate": 1e-2, "epochs": 12},
    "validate_rollouts": {"min_valid_format": 0, "min_contrast": 0, "max_truncated": 1},
    "rl": {"engine": "torch", "iterations": 3, "groups": 4, "learning_rate": 1e-3},
    "checkpoints": {"time_share": 1},
}


def test_the_examples_run_without_the_mlops_tools_and_give_the_pipelines_weights(tmp_path):
    examples = re.findall("```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    (tmp_path / "script.py").write_text("".join([BEFORE, *examples, AFTER]))
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "rl.learning_rate" in done.stderr

    (tmp_path / "own.py").write_text(examples[0].partition("settings = {")[0])
    (tmp_path / "params.yaml").write_text(dump_yaml(read(tmp_path / "settings.json")))
    script, pipeline = tmp_path / "runs/digit", tmp_path
    run_stages(pipeline, *STAGES[: STAGES.index("evaluate")])
    weights = "models/rl/model.safetensors"
    assert (script / weights).read_bytes() == (pipeline / weights).read_bytes()
    assert (script / weights).read_bytes() != (script / "models/sft/model.safetensors").read_bytes()


def test_a_second_call_resumes_and_a_third_does_nothing(tmp_path):
    def interrupt(metrics):
        if metrics["iteration"] == 2:
            raise KeyboardInterrupt

    train = partial(trimtab.train, SMALL, output_dir=tmp_path)
    early = train(until="sft")
    assert (early.model, early.history, early.evaluation) == (tmp_path / "models/sft", [], None)
    warm_start = outputs(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        train(callbacks=[interrupt])
    seen = []
    result = train(callbacks=[lambda metrics: seen.append(metrics["iteration"])])
    assert seen == [3]
    assert [metrics["iteration"] for metrics in result.history] == [1, 2, 3]
    finished = outputs(tmp_path)
    assert warm_start.items() <= finished.items()

    (tmp_path / "params.yaml").write_text(json.dumps(SMALL))
    for settings in (tmp_path / "params.yaml", trimtab.Settings(**SMALL)):
        assert trimtab.train(settings, output_dir=tmp_path) == result
    for key in ("name", "warm_start"):
        from_itself = SMALL | {"model": {"name": "scratch", key: result.model}}
        with pytest.raises(trimtab.TrimtabError, match="the settings read from it"):
            trimtab.train(from_itself, output_dir=tmp_path)
    assert outputs(tmp_path) == finished


@pytest.mark.slow
def test_more_iterations_go_on_from_the_finished_run(tmp_path, capsys):
    def train(keep_last=True, **rl):
        seen, settings = [], SMALL | {"rl": SMALL["rl"] | rl}
        settings["checkpoints"] = {"keep_last": keep_last}
        callbacks = [lambda metrics: seen.append(metrics["iteration"])]
        result = trimtab.train(settings, output_dir=tmp_path, callbacks=callbacks)
        return seen, result.history, " ".join(capsys.readouterr().err.split())

    _, first, _ = train(iterations=2)
    seen, history, said = train(iterations=4)
    assert (seen, history[:2]) == ([3, 4], first)
    assert "goes on from the finished run's iteration 2" in said
    assert len(list(tmp_path.glob(".trimtab/checkpoints/*/step-*"))) == 1

    seen, _, said = train(iterations=1)
    assert seen == [1]
    assert "the checkpoint after iteration 4 is past the new budget" in said
    assert train(keep_last=False, iterations=2, learning_rate=2e-3)[0] == [1, 2]
    seen, _, said = train(iterations=3, learning_rate=2e-3)
    assert seen == [1, 2, 3]
    assert "the finished run's checkpoint is not in this workspace" in said
    shutil.rmtree(tmp_path / "models/rl")
    assert train(iterations=3, learning_rate=2e-3)[0] == [1, 2, 3]


@pytest.mark.parametrize("path", ["models/sft/notes.txt", "data/tasks/train.jsonl"])
def test_files_that_it_did_not_make_are_never_replaced(tmp_path, path):
    (tmp_path / path).parent.mkdir(parents=True)
    (tmp_path / path).write_text("mine")
    with pytest.raises(trimtab.TrimtabError, match="has no record of making it"):
        trimtab.train(SMALL, output_dir=tmp_path)
    assert list(outputs(tmp_path)) == [path]
    assert (tmp_path / path).read_text() == "mine"


def test_an_environment_and_a_reward_from_a_notebook_reach_the_workers(tmp_path):
    cell = {"__name__": "__main__"}
    exec((ROOT / "examples/guess.py").read_text() + "\nbonus = lambda task, episode: 7.0", cell)
    settings = {
        "model": {"name": "scratch"},
        "rollout": {"max_turns": 1, "max_reply_tokens": 2},
        "tasks": {"test": 2},
        "rewards": {"bonus": {"function": cell["bonus"]}},
    }
    with chdir(tmp_path):
        assert trimtab.evaluate("scratch", settings, env=cell["Guess"])["rewards"]["bonus"] == 7
    assert not list(tmp_path.iterdir())


CELL = """
SCALE = 2
def helper(x): return x + 1
class Env:
    limit = 3
    def step(self, x): return helper(x) * SCALE
def make(offset): return lambda x, power=1: Env().step(x) ** power + offset
reward = make(5)
"""


def reference_in(source):
    exec(source, cell := {"__name__": "__main__"})
    return to_reference(cell["reward"])


@pytest.mark.parametrize(
    "edit", ["= 2|= 3", "+ 1|+ 2", "limit = 3|limit = 4", "* S|- S", "power=1|power=2", "(5)|(6)"]
)
def test_editing_anything_that_a_notebooks_function_uses_changes_its_reference(edit):
    assert reference_in(CELL) == reference_in(f"# A comment.\nunused = 1\n{CELL}")
    assert reference_in(CELL) != reference_in(CELL.replace(*edit.split("|")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"until": "stf"}, "Did you mean 'sft'"),
        ({"settings": SMALL | {"rl": {"iteration": 3}}}, "Did you mean 'iterations'"),
        ({"settings": SMALL | {"rl": {"processes": 2}}}, "one process"),
        ({"settings": "absent.yaml"}, "Cannot read absent.yaml"),
        ({"settings": [SMALL]}, "should be a mapping"),
        ({"env": dict}, "subclass of trimtab.Environment"),
        ({"callbacks": [trimtab.Callback]}, "Callback object or a function"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(tmp_path, arguments, message):
    with pytest.raises(trimtab.TrimtabError, match=message):
        trimtab.train(**{"settings": SMALL, "output_dir": tmp_path} | arguments)
    assert not list(tmp_path.iterdir())


def test_every_public_name_exists_and_none_of_the_first_release_is_gone():
    released = "Agent EnvSettings Environment Episode Observation Step StopReason Task ToolCall"
    assert {*released.split(), "TrimtabError", "Turn"} <= set(trimtab.__all__)
    assert all(getattr(trimtab, name).__doc__ for name in trimtab.__all__)
