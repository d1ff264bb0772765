"""A stage reruns only for a reason, and says which. `tasks` is the stage that needs no model."""

from contextlib import chdir
from dataclasses import replace

import pytest

from trimtab.callbacks import MessageList
from trimtab.errors import BusyError
from trimtab.recipes import recipe_text
from trimtab.settings import check_settings, parse_yaml
from trimtab.stages import tasks
from trimtab.stages.context import Attempt, Context
from trimtab.stages.reruns import explain_unused_checkpoints
from trimtab.stages.runner import run_if_stale
from trimtab.stages.versions import VERSIONS, store_version, stored_version
from trimtab.utils import source_hash
from trimtab.utils.locks import hold_lock
from trimtab.workspace import Workspace

LAKE = """
import helper_of_lake
from trimtab.envs.frozenlake import FrozenLake

class Lake(FrozenLake):
    class Settings(FrozenLake.Settings):
        api_key: str = "first-secret"
        server: str = "http://localhost"
"""


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "lake.py").write_text(LAKE)
    (tmp_path / "helper_of_lake.py").write_text("")
    with chdir(tmp_path):
        yield tmp_path


def context_of(folder, train=8, **env):
    params = parse_yaml(recipe_text("tiny"), "tiny")
    params["tasks"] = {"train": train, "validation": 2, "test": 2}
    params["env"] |= {"name": "lake.py:Lake", **env}
    settings = check_settings(params, "tiny")
    return Context("tasks", Workspace(folder), settings, MessageList(), in_pipeline=False)


def run(folder, **changes):
    """Returns whether the stage ran, and what it said."""
    source_hash._read.cache_clear()  # As in a new process.
    context = context_of(folder, **changes)
    return run_if_stale(context), "".join(f"{text}\n" for text in context.callback.texts)


def test_each_cause_of_a_rerun_is_named(folder, monkeypatch):
    ran, said = run(folder)
    assert ran
    assert "Rerunning" not in said
    assert run(folder) == (False, "")
    assert "Rerunning tasks: tasks.train: 8 -> 9.\n" in run(folder, train=9)[1]
    run(folder)

    (folder / "helper_of_lake.py").write_text("# edited\n")
    assert "Rerunning tasks: helper_of_lake.py changed.\n" in run(folder)[1]
    (folder / "data/tasks/test.jsonl").write_text("")
    assert "its output data/tasks/test.jsonl was edited" in run(folder)[1]
    (folder / "data/tasks/train.jsonl").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(tasks, "run", lambda context: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run(folder)
    assert "its last run was interrupted or failed" in run(folder)[1]
    (folder / "data/tasks/train.jsonl").unlink()
    assert "its output data/tasks/train.jsonl is missing" in run(folder)[1]


def test_a_secret_is_never_printed(folder):
    run(folder)
    _, said = run(folder, api_key="second-secret", server="http://me:hunter2@host/v1?sig=hunter3")
    assert "env.api_key: (hidden) -> (hidden)" in said
    assert '"http://localhost" -> "http://host/v1"' in said
    assert "secret" not in said
    assert "hunter" not in said


def test_an_unused_checkpoint_is_explained(folder):
    attempt = Attempt.begin(context_of(folder))
    assert not list(explain_unused_checkpoints(context_of(folder, size=5)))
    (attempt.folder / "step-00000001").mkdir()
    (said,) = explain_unused_checkpoints(context_of(folder, size=5))
    assert attempt.folder.name in said
    assert "env.size: 4 -> 5" in said


def raise_version(monkeypatch, stage):
    fixes = (*VERSIONS[stage].fixes, "Maps were flipped.")
    monkeypatch.setitem(VERSIONS, stage, replace(VERSIONS[stage], fixes=fixes))


def test_an_older_output_is_kept_and_the_fix_is_mentioned_once(folder, monkeypatch):
    run(folder)
    old = Attempt.begin(context_of(folder))
    old.finish()
    raise_version(monkeypatch, "tasks")
    ran, said = run(folder)
    assert not ran
    assert "- Maps were flipped." in said
    assert run(folder) == (False, "")

    assert f"delete {folder / 'data/tasks/train.jsonl'} and" in said
    (folder / "data/tasks/train.jsonl").unlink()
    assert run(folder)[0]
    assert not old.folder.exists()
    assert stored_version(Workspace(folder), "tasks") == VERSIONS["tasks"].number
    assert len(context_of(folder).tasks("test")) == 2
    assert run(folder) == (False, "")


def test_a_run_resumed_from_an_older_checkpoint_keeps_the_older_version(folder, monkeypatch):
    Attempt.begin(context_of(folder))
    raise_version(monkeypatch, "tasks")
    assert "- Maps were flipped." in run(folder)[1]
    assert stored_version(Workspace(folder), "tasks") == VERSIONS["tasks"].number - 1


@pytest.mark.parametrize("stage", sorted(VERSIONS.keys() - {"tasks"}))
def test_every_stage_can_store_its_version(tmp_path, stage):
    store_version(Workspace(tmp_path), stage, 3)
    assert stored_version(Workspace(tmp_path), stage) == 3


def test_a_stage_does_not_run_during_a_pipeline_run(folder):
    with hold_lock(folder / ".trimtab/run.lock", "A run"), pytest.raises(BusyError):
        run(folder)
