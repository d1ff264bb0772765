"""The interface of a training engine, and its plain PyTorch implementation."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from trimtab.episodes import Row
from trimtab.models.budgets import TokenCosts, tokens_per_pass
from trimtab.models.devices import free_memory
from trimtab.models.kernels.activation_checkpointing import enable_activation_checkpointing
from trimtab.models.logprobs import DUMMY_ROWS, LogprobModel, Result, TokenLogprobs
from trimtab.models.probes import check_gpu_kernels
from trimtab.models.settings import ComputeSettings
from trimtab.training.settings import OptimizerSettings

_COMPUTE = ComputeSettings()


class Engine(Protocol):
    """Owns a model's optimizer, and runs its forward pass, backward pass and step."""

    logprob_model: LogprobModel
    can_zero_grad: bool
    """Whether a pass may fail midway and be discarded. It may not if it sends gradients away."""

    def forward(self, rows: Sequence[Row], temperature: float) -> TokenLogprobs:
        """Returns one micro-batch's log-probs and entropies, [rows, tokens], with gradients."""

    def backward(self, loss: Tensor) -> None:
        """Accumulates gradients. The loss is already divided by the whole mini-batch's count."""

    def step(self, learning_rate: float, max_norm: float) -> float:
        """Clips and applies the gradient unless it is not finite, and returns its norm."""

    def zero_grad(self) -> None:
        """Discards the gradients since the last step, if `can_zero_grad` is set."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...

    def close(self) -> None: ...


def make_optimizer(logprob_model: LogprobModel, settings: OptimizerSettings) -> torch.optim.AdamW:
    trained = [parameter for parameter in logprob_model.parameters() if parameter.requires_grad]
    # Each step sets its own learning rate.
    return torch.optim.AdamW(trained, weight_decay=settings.weight_decay, fused=True)


def count_trained(logprob_model: LogprobModel) -> int:
    """Returns the number of trained weights. Under ZeRO-3 only `ds_numel` counts all ranks'."""
    trained = (each for each in logprob_model.parameters() if each.requires_grad)
    return sum(getattr(each, "ds_numel", each.numel()) for each in trained)


def dummy_forward_backward(engine: Engine) -> None:
    """Runs a pass with zero gradient, since under ZeRO every rank must join every pass."""
    engine.backward(0 * engine.forward(DUMMY_ROWS, 1.0).logp.sum())


def accumulate(engine: Engine, run_passes: Callable[[], Result]) -> Result:
    """Calls `run_passes`, and starts again with smaller passes if the GPU runs out of memory."""
    return engine.logprob_model.shrinking_passes(run_passes, engine.can_zero_grad, engine.zero_grad)


def prepare_step(optimizer: torch.optim.Optimizer, learning_rate: float, max_norm: float) -> float:
    """Sets the learning rate, clips the gradient, and returns its norm before clipping."""
    (group,) = optimizer.param_groups
    group["lr"] = learning_rate
    return float(torch.nn.utils.clip_grad_norm_(group["params"], max_norm))


class TorchEngine:
    """Trains in a single process with PyTorch's AdamW."""

    can_zero_grad = True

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

    def zero_grad(self) -> None:
        self._optimizer.zero_grad()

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
    precision = "bf16" if logprob_model.model.dtype == torch.bfloat16 else "fp32"
    compute = compute.model_copy(update={"precision": precision})
    # ZeRO-3 gathers weights in hooks, and peft makes a new class for experts in every pass.
    if compute.zero == 3 or any(
        hasattr(each, "parameter_name") for each in logprob_model.modules()
    ):
        logprob_model.compile_layers = False
    check_gpu_kernels(logprob_model, gradients=True)
    if compute.activation_checkpointing:
        enable_activation_checkpointing(logprob_model.model)
    engine: Engine
    if settings.engine == "torch":
        engine = TorchEngine(logprob_model, settings)
    else:
        from trimtab.training.engines.deepspeed import DeepSpeedEngine

        engine = DeepSpeedEngine(logprob_model, settings, compute)
    _size_passes(logprob_model, compute)
    return engine


def _size_passes(logprob_model: LogprobModel, compute: ComputeSettings) -> None:
    """Fits `tokens_per_pass` to the GPU memory that the optimizer leaves."""
    model, ranks = logprob_model.model, logprob_model.ranks
    if compute.tokens_per_pass != "auto" or (free := free_memory(model.device)) is None:
        return
    # The gradients and AdamW's two moments do not exist before the first step.
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    later = trained * (model.dtype.itemsize + (compute.offload == "none") * 8 / ranks.size)
    costs = TokenCosts.of(model.config)
    kept = costs.checkpointed if compute.activation_checkpointing else costs.activations
    token_bytes = kept * model.dtype.itemsize
    logprob_model.tokens_per_pass = tokens_per_pass(compute, free - later, token_bytes)
