from trimtab.stages.context import outputs_of, stage_names
from workspaces import call, call_here, make_workspace

FIRST_RELEASE = "# Trimtab's checkpoints, locks and embedded services\n/.trimtab/\n__pycache__/\n"
LEFT_BEHIND = ["reports/arena/latest/index.html", "dvc_plots/index.html", "models/.rl.partial/a"]
USERS = ["data/mine.jsonl", "models/mine.dvc", "reports/notes.md"]


def status_after_writing(folder):
    outputs = [output for stage in stage_names() for output in outputs_of(stage)]
    for name in [*outputs, *LEFT_BEHIND, *USERS]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return set(call(folder, "git", "status", "--short", "-uall").stdout.splitlines())


def test_git_shows_only_what_to_commit_in_a_new_workspace_and_in_an_old_one(tmp_path):
    expected = {f"?? {name}" for name in (".gitignore", "dvc.yaml", "params.yaml", *USERS)}
    expected |= {f"A  {name}" for name in (".dvc/.gitignore", ".dvc/config", ".dvcignore")}
    assert status_after_writing(make_workspace(tmp_path / "new")) == expected

    ignored = make_workspace(tmp_path / "old") / ".gitignore"
    ignored.write_text(FIRST_RELEASE)
    assert ".gitignore" in call_here(ignored.parent, "stage", "fingerprint").output
    assert status_after_writing(ignored.parent) == expected
    assert ignored.read_text().startswith(FIRST_RELEASE)
    assert ignored.read_text().count("/.trimtab/") == 1

    ignored.write_text(edited := ignored.read_text().replace("/reports/arena/\n", ""))
    assert ".gitignore" not in call_here(ignored.parent, "stage", "fingerprint").output
    assert ignored.read_text() == edited
