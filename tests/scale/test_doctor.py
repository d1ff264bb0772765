import pytest

from qwen import QWEN3_4B, QWEN3_8B, QWEN3_VL_4B
from servers import free_port
from trimtab.doctor import Doctor
from trimtab.errors import SettingsError
from trimtab.models.settings import LoraSettings
from trimtab.recipes import recipe_text
from trimtab.settings import check_settings, parse_yaml
from trimtab.stages.context import Context
from trimtab.training.memory import Shape
from trimtab.workspace import Workspace
from workspaces import call_here, edit, make_workspace, refusal


def test_parameters_are_counted_as_the_makers_count_them():
    assert Shape.of(QWEN3_4B, None).parameters == 4_022_468_096
    adapted = Shape.of(QWEN3_8B, LoraSettings(rank=8, targets=["q_proj"]))
    assert (adapted.parameters, adapted.trained) == (8_190_735_360, 36 * 8 * 2 * 4096)


@pytest.mark.parametrize(
    "recipe", ["alfworld", "webshop", "math", "sokoban", "sokoban-vision", "alfworld-8b"]
)
def test_a_gpu_recipe_fits_its_gpus_and_would_not_without_its_settings(tmp_path, recipe):
    {"alfworld-8b": QWEN3_8B, "sokoban-vision": QWEN3_VL_4B}.get(recipe, QWEN3_4B).save_pretrained(
        tmp_path
    )
    params = parse_yaml(recipe_text(recipe), recipe) | {"model": {"name": str(tmp_path)}}

    def check(params):
        context = Context("rl", Workspace(tmp_path), check_settings(params, recipe))
        return Doctor(context, gpu_bytes=80e9).checks()["rl memory"]()

    assert "GB a process" in check(params)
    with pytest.raises(SettingsError, match=r"A GPU has \d\d GB for it"):
        check(params | {"compute": {}})


def test_the_doctor_names_every_problem_at_once(tmp_path):
    folder, nobody = make_workspace(tmp_path / "w"), f"http://127.0.0.1:{free_port()}"
    assert "FAILED" not in call_here(folder, "doctor").output
    edit(folder, "sampler", engine="vllm", servers=[nobody])
    edit(folder, "launch", rl="no-such-launcher --nodes 2")
    edit(folder, "rollout", max_prompt_tokens=9000)
    edit(folder, "rewards", mine={"function": "missing.py:reward"})
    told = refusal(folder, "trimtab", "doctor", MLFLOW_TRACKING_URI=nobody, PREFECT_API_URL=nobody)
    assert "episodes: not checked, since it needs data and model" in told
    assert "would fail on: data, model, sampler, MLflow, Prefect, launch." in told
