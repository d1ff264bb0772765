"""LoRA through peft. The adapters are injected in place, so it stays a transformers model."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from trimtab.episodes import Row
from trimtab.errors import SettingsError
from trimtab.models.logprobs import LogprobModel, TokenLogprobs
from trimtab.models.processor import is_multimodal
from trimtab.models.settings import LoraSettings
from trimtab.utils.hashing import derive_seed

EXPERTS = "experts"
"""The name in `lora.targets` for the fused weights of a mixture of experts."""
# Stored checkpoints of these hold adapters in the vision tower too, and must still load.
_ADAPTED_WITH_TOWER = ("gemma3",)


def add_adapters(model: PreTrainedModel, settings: LoraSettings, seed: int) -> None:
    """Adds LoRA adapters in place and freezes all other weights. The outputs stay the same."""
    from peft import LoraConfig, inject_adapter_in_model  # It takes seconds to import.

    head, scope = model.get_output_embeddings(), _language_model_prefix(model)
    modules = {name: each for name, each in model.named_modules() if name.startswith(scope)}
    kinds = sorted(
        {
            name.rpartition(".")[2]
            for name, module in modules.items()
            if isinstance(module, torch.nn.Linear) and module is not head
        }
    )
    fused = {
        f"{EXPERTS}.{key}"
        for name, module in modules.items()
        for key, parameter in module.named_parameters(recurse=False)
        if name.endswith(f".{EXPERTS}") and parameter.ndim == 3
    }
    known = [*kinds, *([EXPERTS] if fused else [])]
    if unknown := [name for name in settings.targets or () if name not in known]:
        raise SettingsError(
            f"lora.targets: no linear layer is named '{unknown[0]}'. Use {', '.join(known)}."
        )
    if not kinds:
        raise SettingsError("lora: the model has no linear layer to adapt.")
    targets = settings.targets or kinds
    config = LoraConfig(
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=[name for name in targets if name in kinds],
        target_parameters=sorted(fused) if EXPERTS in targets else None,
        exclude_modules=f"(?!{re.escape(scope)}).*" if scope else None,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(seed, "lora"))
        try:
            inject_adapter_in_model(config, model).eval()
        except ValueError as error:
            raise SettingsError(f"lora.targets: {error}") from error


def adapted_layers(model: torch.nn.Module) -> dict[str, Any]:
    """Returns the layers that have an adapter, by name."""
    return {name: each for name, each in model.named_modules() if hasattr(each, "lora_A")}


def adapted_weight(layer: Any) -> torch.nn.Parameter:
    """Returns the frozen weight that one of the `adapted_layers` adds to."""
    # peft wraps fused experts once for each of their weights, and names that weight.
    weight: torch.nn.Parameter = getattr(
        layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
    )
    return weight


@torch.no_grad()
def merged_weight(layer: Any) -> Tensor:
    """Returns a new tensor with the sum of a layer's `adapted_weight` and its adapter."""
    weight = adapted_weight(layer)
    if getattr(layer, "num_experts", 1) > 1:
        # This is the trainer's own operation, and it needs no fp32 copy of all the experts.
        left, right, scale = layer.get_delta_factors("default")
        return torch.baddbmm(weight, left, right, alpha=scale)
    delta: Tensor = layer.get_delta_weight("default")
    return (weight.float() + delta.float()).to(weight.dtype)


def _language_model_prefix(model: PreTrainedModel) -> str:
    """Returns how the names of the layers to adapt start. Text never reaches a model's towers."""
    if not is_multimodal(model) or model.config.model_type in _ADAPTED_WITH_TOWER:
        return ""
    decoder = model.get_decoder()
    return next(
        (f"{name}." for name, each in model.named_modules() if name and each is decoder), ""
    )


@dataclass(frozen=True)
class AdaptersDisabled:
    """Serves as the reference model by disabling the policy's adapters, so it needs no copy."""

    logprob_model: LogprobModel

    def compute_logprobs(self, rows: Sequence[Row], temperature: float = 1.0) -> TokenLogprobs:
        with self._disabled():
            return self.logprob_model.compute_logprobs(rows, temperature)

    @contextmanager
    def _disabled(self) -> Iterator[None]:
        layers = adapted_layers(self.logprob_model).values()
        for layer in layers:
            layer.enable_adapters(False)
        try:
            yield
        finally:
            for layer in layers:
                layer.enable_adapters(True)
