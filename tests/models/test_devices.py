"""What `auto` chooses. A GPU's presence and its driver's faults are simulated."""

import pytest
import torch
from pydantic import ValidationError
from transformers import Qwen3Config

from families import FAMILIES
from helpers import make_policy
from trimtab.build import Builder
from trimtab.errors import SettingsError
from trimtab.models import budgets, devices
from trimtab.models.settings import ComputeSettings, LoraSettings
from trimtab.settings import Settings
from trimtab.training.engines.base import make_engine
from trimtab.training.memory import Shape, estimate
from trimtab.training.settings import SFTSettings
from trimtab.training.sft import SFTState

AUTO = ComputeSettings()
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update."


def pretend_gpu(monkeypatch, has_bf16=True):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: has_bf16)


def builder(folder, **sections):
    return Builder(
        Settings(model={"name": "scratch"}, env={"name": "frozenlake"}, **sections), folder
    )


@pytest.mark.parametrize(
    ("cuda", "cause"),
    [("13.0", r"too old \(found version 12040\).*CUDA 13.0"), (None, "CPU build")],
)
def test_an_unusable_gpu_is_an_error_unless_it_was_declined(cuda, cause, tmp_path, monkeypatch):
    def init():
        raise RuntimeError(OLD_DRIVER)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    monkeypatch.setattr(devices, "_DEVICE_FILES", tmp_path)
    assert devices.choose_device(AUTO).type == "cpu"
    (tmp_path / "nvidia0").touch()
    with pytest.raises(SettingsError, match=cause):
        devices.choose_device(AUTO)
    assert devices.choose_device(ComputeSettings(device="cpu")).type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.choose_device(AUTO).type == "cpu"


@pytest.mark.parametrize(
    ("has_bf16", "sections", "expected"),
    [
        (True, {}, "bf16"),
        (False, {}, "fp32"),
        (True, {"compute": {"device": "cpu"}}, "fp32"),
        (True, {"compute": {"precision": "fp32"}}, "fp32"),
        (True, {"rl": {"engine": "torch"}}, "fp32"),
    ],
)
def test_precision_follows_the_device(has_bf16, sections, expected, tmp_path, monkeypatch):
    pretend_gpu(monkeypatch, has_bf16)
    assert builder(tmp_path, **sections).compute.precision == expected


def test_a_run_that_began_in_fp32_resumes_in_fp32_on_a_gpu(tmp_path, monkeypatch):
    engine = make_engine(make_policy().logprob_model, SFTSettings(engine="torch"))
    began = builder(tmp_path, compute={"precision": "fp32"})
    began.checkpoints("sft", tmp_path).save(3, engine, SFTState(step=3))
    pretend_gpu(monkeypatch)
    later = builder(tmp_path)
    assert later.resuming(tmp_path).compute.precision == "fp32"
    assert later.resuming(tmp_path / "new").compute.precision == "bf16"
    assert later.checkpoints("sft", tmp_path).restore(engine, SFTState).step == 3


def test_budgets_follow_free_memory_and_keep_their_old_values_on_a_cpu():
    policy, given = make_policy(), ComputeSettings(tokens_per_pass=7, cache_tokens=9)
    assert (policy.logprob_model.tokens_per_pass, policy.cache_tokens()) == (2048, 32768)
    assert (budgets.tokens_per_pass(given, 1e9, 1), budgets.cache_tokens(given, 1e9, 1)) == (7, 9)
    sizes = [budgets.tokens_per_pass(AUTO, free, 10**6) for free in (-1e9, 9e9, 80e9)]
    assert sizes == [1024, 4096, 16384]


@pytest.mark.parametrize("value", [0, "many"])
def test_a_bad_budget_names_both_choices(value):
    with pytest.raises(ValidationError, match="a positive whole number or 'auto'"):
        ComputeSettings(tokens_per_pass=value)


def test_the_estimate_fits_auto_budgets_to_the_gpu():
    config = Qwen3Config(hidden_size=1024, intermediate_size=3072, num_key_value_heads=8)
    shape, compute = Shape.of(config, None), ComputeSettings(precision="bf16")
    small, large = (estimate(shape, compute, 1, 512, gpu_bytes=size) for size in (40e9, 80e9))
    assert small.total < 40e9 < large.total < 80e9


@pytest.mark.parametrize("family", FAMILIES)
def test_memory_is_estimated_for_every_family(family):
    model = FAMILIES[family]()
    shape = Shape.of(model.config, LoraSettings(rank=2))
    assert 0 < shape.trained < shape.parameters == model.num_parameters()
    assert shape.token_costs.cached > 0
