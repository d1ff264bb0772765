"""The interface of a training engine, and its plain PyTorch implementation."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from trimtab.episodes import Row
from trimtab.models.kernels.activation_checkpointing import enable_activation_checkpointing
from trimtab.models.logprobs import DUMMY_ROWS, LogprobModel, TokenLogprobs
from trimtab.models.settings import ComputeSettings
from trimtab.training.settings import OptimizerSettings

_COMPUTE = ComputeSettings()


class Engine(Protocol):
    """Owns a model's optimizer, and runs its forward pass, backward pass and step."""

    logprob_model: LogprobModel

    def forward(self, rows: Sequence[Row], temperature: float) -> TokenLogprobs:
        """Returns one micro-batch's log-probs and entropies, [rows, tokens], with gradients."""

    def backward(self, loss: Tensor) -> None:
        """Accumulates gradients. The loss is already divided by the whole mini-batch's count."""

    def step(self, learning_rate: float, max_norm: float) -> float:
        """Clips and applies the gradient unless it is not finite, and returns its norm."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...

    def close(self) -> None: ...


def make_optimizer(logprob_model: LogprobModel, settings: OptimizerSettings) -> torch.optim.AdamW:
    trained = [parameter for parameter in logprob_model.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(
        trained, settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )


def dummy_forward_backward(engine: Engine) -> None:
    """Runs a pass with zero gradient, since under ZeRO every rank must join every pass."""
    engine.backward(0 * engine.forward(DUMMY_ROWS, 1.0).logp.sum())


def prepare_step(optimizer: torch.optim.Optimizer, learning_rate: float, max_norm: float) -> float:
    """Sets the learning rate, clips the gradient, and returns its norm before clipping."""
    (group,) = optimizer.param_groups
    group["lr"] = learning_rate
    return float(torch.nn.utils.clip_grad_norm_(group["params"], max_norm))


class TorchEngine:
    """Trains in a single process with PyTorch's AdamW."""

    def __init__(self, logprob_model: LogprobModel, settings: OptimizerSettings) -> None:
        self.logprob_model = logprob_model
        self._optimizer = make_optimizer(logprob_model, settings)

    def forward(self, rows: Sequence[Row], temperature: float) -> TokenLogprobs:
        output: TokenLogprobs = self.logprob_model(rows, temperature)
        return output

    def backward(self, loss: Tensor) -> None:
        torch.autograd.backward(loss)

    def step(self, learning_rate: float, max_norm: float) -> float:
        self.logprob_model.revision += 1
        norm = prepare_step(self._optimizer, learning_rate, max_norm)
        if math.isfinite(norm):
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def save(self, folder: Path) -> None:
        state = {"model": self._trainable_parameters(), "optimizer": self._optimizer.state_dict()}
        torch.save(state, folder / "engine.pt")

    def load(self, folder: Path) -> None:
        state = torch.load(folder / "engine.pt", map_location="cpu")
        self.logprob_model.revision += 1
        for name, tensor in self._trainable_parameters().items():
            tensor.copy_(state["model"][name])
        self._optimizer.load_state_dict(state["optimizer"])

    def close(self) -> None:
        self._optimizer.state.clear()

    def _trainable_parameters(self) -> dict[str, Tensor]:
        return {
            name: p.detach() for name, p in self.logprob_model.named_parameters() if p.requires_grad
        }


def make_engine(
    logprob_model: LogprobModel, settings: OptimizerSettings, compute: ComputeSettings = _COMPUTE
) -> Engine:
    """Builds the engine that `settings.engine` names, around a policy or a critic."""
    if compute.activation_checkpointing:
        enable_activation_checkpointing(logprob_model.model)
    if settings.engine == "torch":
        return TorchEngine(logprob_model, settings)
    from trimtab.training.engines.deepspeed import DeepSpeedEngine

    return DeepSpeedEngine(logprob_model, settings, compute)
