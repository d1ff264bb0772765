"""LoRA through peft. The adapters are injected in place, so it stays a transformers model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedModel

from trimtab.episodes import Row
from trimtab.errors import SettingsError
from trimtab.models.logprobs import LogprobModel, TokenLogprobs
from trimtab.models.settings import LoraSettings
from trimtab.utils.hashing import derive_seed


def add_adapters(model: PreTrainedModel, settings: LoraSettings, seed: int) -> None:
    """Adds LoRA adapters in place and freezes all other weights. The outputs stay the same."""
    from peft import LoraConfig, inject_adapter_in_model  # It takes seconds to import.

    head = model.get_output_embeddings()
    layers = [
        name
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and module is not head
    ]
    kinds = sorted({name.rpartition(".")[2] for name in layers})
    if unknown := [name for name in settings.targets or () if name not in kinds]:
        raise SettingsError(
            f"lora.targets: no linear layer is named '{unknown[0]}'. Use {', '.join(kinds)}."
        )
    if not kinds:
        raise SettingsError("lora: the model has no linear layer to adapt.")
    targets = [*(settings.targets or kinds)]
    config = LoraConfig(r=settings.rank, lora_alpha=settings.alpha, target_modules=targets)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(derive_seed(seed, "lora"))
        inject_adapter_in_model(config, model).eval()


def adapted_layers(model: torch.nn.Module) -> dict[str, Any]:
    """Returns the layers that have an adapter, by name."""
    return {name: each for name, each in model.named_modules() if hasattr(each, "lora_A")}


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
