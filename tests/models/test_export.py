"""Loading and exporting: what is refused, what is carried along, and what the check catches."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText, T5Config

from families import FAMILIES, ORIGINAL_CONTEXT, language_model
from helpers import LIMITS, PROMPT, make_tokenizer
from trimtab.episodes import Row
from trimtab.errors import DataError, SettingsError
from trimtab.models import weights
from trimtab.models.lora import adapted_layers, adapted_weight, add_adapters
from trimtab.models.policy import Policy
from trimtab.models.settings import ComputeSettings, LoraSettings
from trimtab.models.weights import as_stored, export, full_tensors
from trimtab.rollout.actors import check_context

CPU = ComputeSettings(device="cpu")
SHORT = Row.of_turn(tuple(range(3, 20)), (5, 6, 7, 8))
LONG = Row.of_turn(tuple(range(100, 200)), (5, 6, 7, 8))


def policy_of(model, **compute):
    return Policy.of(model, make_tokenizer(), PROMPT, ComputeSettings(device="cpu", **compute))


def saved(model, folder, **config):
    model.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    edit_config(folder, **config)
    return folder


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    tensors = load_file(path := folder / "model.safetensors")
    change(tensors)
    save_file(tensors, path, {"format": "pt"})


def logp(policy, *rows):
    return policy.logprob_model.compute_logprobs(rows or [SHORT]).logp[0]


UP = "model.layers.1.mlp.up_proj.weight"
FAULTS = {
    "lacks weights.*up_proj": lambda folder: edit_weights(folder, lambda each: each.pop(UP)),
    "does not use: extra": lambda folder: edit_weights(
        folder, lambda each: each.update(extra=torch.ones(1))
    ),
    "differ from the trainer's by 0": lambda folder: edit_weights(
        folder, lambda each: each[UP].neg_()
    ),
    "differ from the trainer's by nan": lambda folder: edit_weights(
        folder, lambda each: each[UP].fill_(torch.nan)
    ),
    "differ from the trainer's": lambda folder: edit_config(folder, hidden_act="sigmoid"),
    "Cannot load.*header": lambda folder: (folder / "model.safetensors").write_bytes(b"cut"),
    "wrong shape.*down_proj": lambda folder: edit_config(folder, intermediate_size=32),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("cause", FAULTS)
def test_a_wrong_export_is_an_error_and_leaves_the_earlier_one(cause, precision, tmp_path):
    policy, folder = policy_of(FAMILIES["Llama"](), precision=precision), tmp_path / "model"
    export(policy, folder)
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with pytest.raises(DataError, match=f"is not the trained model.*{cause}"):
        export(policy, folder, finish=FAULTS[cause])
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    assert list(tmp_path.iterdir()) == [folder]


def test_adapters_on_experts_that_were_not_merged_are_caught(tmp_path, monkeypatch):
    policy = policy_of(FAMILIES["Qwen3-MoE"]())
    add_adapters(policy.model, LoraSettings(rank=2, targets=["experts"]), 0)
    for layer in adapted_layers(policy.model).values():
        layer.lora_B["default"].weight.data.fill_(0.01)
    monkeypatch.setattr(weights, "merged_weight", adapted_weight)
    with pytest.raises(DataError, match="differ from the trainer's"):
        export(policy, tmp_path / "model")


@pytest.mark.parametrize("scale", [1e4, torch.nan])
def test_a_collapsed_policy_is_exported_as_it_is_and_no_random_number_is_drawn(scale, tmp_path):
    policy = policy_of(FAMILIES["Llama"]())
    policy.model.lm_head.weight.data *= scale
    generator = torch.get_rng_state()
    export(policy, tmp_path / "model")
    assert torch.equal(torch.get_rng_state(), generator)
    stored = load_file(tmp_path / "model/model.safetensors")["lm_head.weight"]
    torch.testing.assert_close(stored, policy.model.lm_head.weight.data, equal_nan=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_transfer_to_vllm_has_the_tensors_of_an_exported_file(family, tmp_path):
    policy = Policy.load(saved(FAMILIES[family](), tmp_path / "start"), PROMPT, CPU)
    add_adapters(policy.model, LoraSettings(rank=2), 0)
    export(policy, tmp_path / "model", untie=True, verify=False)
    sent = dict(as_stored(policy.model, full_tensors(policy.model, untie=True)))
    torch.testing.assert_close(sent, load_file(tmp_path / "model/model.safetensors"))


@pytest.mark.parametrize("family", [name for name in FAMILIES if "multimodal" in name])
def test_the_processor_reaches_every_export(family, tmp_path):
    source, files = saved(FAMILIES[family](), tmp_path / "0"), {}
    for name in ("processor_config.json", "preprocessor_config.json"):
        (source / name).write_text(files.setdefault(name, json.dumps({"name": name})))
    for stage in "12":
        policy = Policy.load(source, PROMPT, CPU)
        source.rename(source.with_suffix(".gone"))
        export(policy, source := tmp_path / stage)
    assert {name: (source / name).read_text() for name in files} == files


def test_qwen3_5_is_trained_and_exported_without_its_vision_tower(tmp_path):
    tower = {"depth": 1, "hidden_size": 32, "num_heads": 2, "intermediate_size": 32}
    text = FAMILIES["Qwen3.5"]().config.to_dict()
    config = AutoConfig.for_model("qwen3_5", text_config=text, vision_config=tower)
    whole = AutoModelForImageTextToText.from_config(config).eval()
    export(Policy.load(saved(whole, tmp_path / "start"), PROMPT, CPU), tmp_path / "model")
    loaded, ids = Policy.load(tmp_path / "model", PROMPT, CPU).model, torch.tensor([SHORT.ids])
    assert loaded.config.model_type == "qwen3_5_text"
    torch.testing.assert_close(loaded(ids).logits, whole(ids).logits)


@pytest.mark.parametrize("family", ["Gemma 4, multimodal", "Mistral 3, multimodal"])
def test_lora_leaves_the_towers_alone(family):
    add_adapters(model := FAMILIES[family](), LoraSettings(rank=2), 0)
    assert {name.split(".")[1] for name in adapted_layers(model)} == {"language_model"}


@pytest.mark.parametrize("family", ["Qwen3", "Qwen3-MoE", "GLM-MoE", "Gemma 3, multimodal"])
def test_default_adapters_have_the_names_and_order_of_stored_checkpoints(family):
    from peft import LoraConfig, inject_adapter_in_model

    ours, stored = FAMILIES[family](), FAMILIES[family]()
    add_adapters(ours, LoraSettings(rank=2), 0)
    linear = {name for name, each in stored.named_modules() if isinstance(each, torch.nn.Linear)}
    kinds = sorted({name.rpartition(".")[2] for name in linear - {"lm_head"}})
    inject_adapter_in_model(LoraConfig(r=2, target_modules=kinds), stored)
    found, expected = (
        [(name, each.shape) for name, each in model.named_parameters() if each.requires_grad]
        for model in (ours, stored)
    )
    assert found == expected


@pytest.mark.parametrize(
    ("family", "target", "cause"),
    [("Llama", "experts", "no linear layer is named"), ("GLM-MoE", "up_proj", "gate_proj")],
)
def test_targets_that_cannot_be_adapted_are_named(family, target, cause):
    with pytest.raises(SettingsError, match=f"lora.targets: .*{cause}"):
        add_adapters(FAMILIES[family](), LoraSettings(targets=[target]), 0)


def test_the_padded_path_of_a_loaded_model_honours_its_soft_cap(tmp_path):
    model = FAMILIES["Gemma 2"]()
    padded = ComputeSettings(device="cpu", prefix_tree=False)
    loaded = Policy.load(saved(model, tmp_path), PROMPT, padded).model
    ids = torch.tensor([SHORT.ids])
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits)
    for layer in model.model.layers:
        layer.self_attn.attn_logit_softcapping = None
    assert (loaded(ids).logits - model(ids).logits).abs().max() > 0.1


DYNAMIC = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 8.0}
CHANGING_ROPE = {
    "longrope": FAMILIES["Phi"],
    "dynamic": lambda: language_model("llama", rope_parameters=DYNAMIC, max_position_embeddings=32),
    "dynamic by layer": lambda: language_model(
        "gemma3_text",
        layer_types=["sliding_attention", "full_attention"],
        rope_parameters={"sliding_attention": DYNAMIC, "full_attention": DYNAMIC},
        max_position_embeddings=32,
    ),
}


@pytest.mark.parametrize("prefix_tree", [False, True])
@pytest.mark.parametrize("kind", CHANGING_ROPE)
def test_a_rows_log_probs_do_not_depend_on_its_neighbours(kind, prefix_tree):
    model, ids = CHANGING_ROPE[kind](), torch.tensor([SHORT.ids])
    alone = model(ids).logits[0, -5:-1].log_softmax(-1)[range(4), ids[0, -4:]]
    model(torch.tensor([LONG.ids]))  # This leaves the frequencies of a long row behind.
    beside = logp(policy_of(model, prefix_tree=prefix_tree), SHORT, LONG)
    torch.testing.assert_close(beside, alone, atol=1e-4, rtol=0)


def test_longrope_is_refused_beyond_its_short_context_unless_its_factors_are_equal():
    def limits(total):
        return LIMITS.model_copy(update={"max_prompt_tokens": total - LIMITS.max_reply_tokens})

    config = FAMILIES["Phi"]().config
    check_context(config, limits(ORIGINAL_CONTEXT))
    with pytest.raises(SettingsError, match=f"beyond {ORIGINAL_CONTEXT} tokens.*LongRoPE"):
        check_context(config, limits(ORIGINAL_CONTEXT + 1))
    config.rope_parameters["short_factor"] = config.rope_parameters["long_factor"]
    check_context(config, limits(ORIGINAL_CONTEXT + 1))


def assert_trains_and_exports(source, expected, folder):
    policy = Policy.load(source, PROMPT, CPU)
    torch.testing.assert_close(policy.model.state_dict(), expected.state_dict())
    policy.logprob_model([SHORT]).logp.sum().backward()
    assert all(each.grad is not None for each in policy.model.parameters())
    export(policy, folder)
    assert "quantization_config" not in (folder / "config.json").read_text()


def test_mxfp4_is_dequantized(tmp_path):
    model = FAMILIES["gpt-oss"]()
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])

    def quantize(tensors):
        for name, weight in model.named_parameters():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                codes = torch.randint(16, weight.mT.shape)
                weight.data = (values[codes] / 32).mT.contiguous()
                blocks = (codes[..., ::2] | codes[..., 1::2] << 4).unflatten(-1, (-1, 16))
                tensors[f"{name}_blocks"] = blocks.byte()
                tensors[f"{name}_scales"] = torch.full(blocks.shape[:-1], 127 - 5).byte()
                del tensors[name]

    source = saved(model, tmp_path / "start", quantization_config={"quant_method": "mxfp4"})
    edit_weights(source, quantize)
    assert_trains_and_exports(source, model, tmp_path / "model")


def test_fp8_is_dequantized(tmp_path):
    model = FAMILIES["Qwen3"]()

    def quantize(tensors):
        for name, weight in model.named_parameters():
            if name.endswith("proj.weight"):
                tensors[name] = (64 * weight.data).to(torch.float8_e4m3fn)
                tensors[f"{name}_scale_inv"] = torch.full([n // 32 for n in weight.shape], 1 / 64)
                weight.data = tensors[name].float() / 64

    fp8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    edit_weights(source := saved(model, tmp_path / "start", quantization_config=fp8), quantize)
    assert_trains_and_exports(source, model, tmp_path / "model")


@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes", "compressed-tensors", "novel"])
def test_other_quantized_models_are_refused_by_name(method, tmp_path):
    saved(FAMILIES["Llama"](), tmp_path, quantization_config={"quant_method": method})
    with pytest.raises(DataError, match=f"quantized with {method}"):
        Policy.load(tmp_path, PROMPT, CPU)


def test_a_model_of_another_kind_or_with_missing_weights_is_refused(tmp_path):
    T5Config().save_pretrained(tmp_path / "t5")
    with pytest.raises(DataError, match="type 't5' cannot be trained"):
        Policy.load(tmp_path / "t5", PROMPT, CPU)
    edit_weights(saved(FAMILIES["Llama"](), tmp_path / "cut"), lambda each: each.pop(UP))
    with pytest.raises(DataError, match=f"would be random: {UP}"):
        Policy.load(tmp_path / "cut", PROMPT, CPU)
