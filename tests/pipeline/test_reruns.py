"""What a change reruns, and what it does not."""

import json
import shutil

import pytest

from helpers import ROOT
from workspaces import NAME, STAGES, call, edit, mlflow_of, outputs, read, refusal, runs_of


def stale(folder, **variables):
    """The stages that DVC would run first, before any knock-on effect."""
    call(folder, "trimtab", "stage", "fingerprint", **variables)
    return set(json.loads(call(folder, "dvc", "status", "--json").stdout)) - {"fingerprint"}


def test_a_second_run_recomputes_nothing_and_registers_nothing(trained):
    before = outputs(trained)
    assert call(trained, "dvc", "repro").output.count("didn't change, skipping") == len(STAGES)
    assert "Nothing to do" in call(trained, "trimtab", "run").output
    assert outputs(trained) == before
    assert len(mlflow_of(trained).search_model_versions(f"name = '{NAME}'")) == 1


def test_a_new_rate_reruns_only_rl_and_evaluate_from_the_warm_start(copy):
    before, first = outputs(copy), read(copy / "reports/rl.jsonl")[0]
    edit(copy, "rl", learning_rate=5e-4, iterations=1)
    output = call(copy, "dvc", "repro").output
    assert [stage for stage in STAGES if f"Running stage '{stage}'" in output] == ["rl", "evaluate"]
    assert "rl.learning_rate: 0.001 -> 0.0005" in output
    assert "models/rl, an output of rl, changed" in output
    assert outputs(copy)["models/sft/model.safetensors"] == before["models/sft/model.safetensors"]
    (again,) = read(copy / "reports/rl.jsonl")
    for same in ("validation_success", "success", "entropy"):
        assert again[same] == first[same]
    assert again["kl_reference"] == 0 != again["kl_old"] != first["kl_old"]
    assert "last_validation_success" in again

    assert f"models:/{NAME}/2" in call(copy, "trimtab", "run").output
    assert len(runs_of(mlflow_of(copy), "rl")) == 2


@pytest.mark.slow
def test_more_iterations_go_on_from_the_finished_run_in_a_new_mlflow_run(copy):
    before = read(copy / "reports/rl.jsonl")
    edit(copy, "rl", iterations=21)
    assert "Resuming RL after iteration 20." in call(copy, "dvc", "repro", "rl").output
    assert read(copy / "reports/rl.jsonl")[:-1] == before
    runs = runs_of(mlflow_of(copy), "rl")
    assert [run.data.params["rl.iterations"] for run in runs] == ["21", "20"]
    assert len(mlflow_of(copy).get_metric_history(runs[0].info.run_id, "success")) == 21


def test_how_and_where_it_runs_reruns_nothing(copy):
    edit(copy, "compute", tokens_per_pass=77)
    edit(copy, "checkpoints", time_share=1)
    edit(copy, "registry", name="another")
    text = (copy / "params.yaml").read_text()
    (copy / "params.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert stale(copy) == set()


def test_a_change_to_trimtabs_own_source_reruns_nothing(copy, tmp_path):
    package = shutil.copytree(ROOT / "components/trimtab", tmp_path / "elsewhere/trimtab")
    for file in package.rglob("*.py"):
        with file.open("a") as source:
            source.write("# changed\n")
    assert stale(copy, PYTHONPATH=str(package.parent)) == set()


def test_bad_settings_stop_dvc_before_it_deletes_an_output(copy):
    before = outputs(copy)
    edit(copy, "rl", group_size=1)
    assert "rl.group_size" in refusal(copy, "dvc", "repro")
    assert "rl.group_size" in refusal(copy, "trimtab", "run")
    assert outputs(copy) == before
