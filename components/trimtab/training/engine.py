"""An engine owns the optimiser. This one is plain PyTorch."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from trimtab.episodes import Row
from trimtab.policy.recompute import recompute_layers
from trimtab.policy.scoring import IDLE_ROWS, Scorer, Scores
from trimtab.policy.settings import ComputeSettings
from trimtab.training.settings import OptimizerSettings

_COMPUTE = ComputeSettings()


class Engine(Protocol):
    scorer: Scorer

    def forward(self, rows: Sequence[Row], temperature: float) -> Scores:
        """The scores of one micro-batch, with gradients."""

    def backward(self, loss: Tensor) -> None:
        """Adds to the gradient. The loss already has the whole mini-batch's denominator."""

    def step(self, learning_rate: float, max_norm: float) -> float:
        """Clips and applies the gradient and returns its norm. Skips one that is not finite."""

    def save(self, folder: Path) -> None: ...

    def load(self, folder: Path) -> None: ...

    def close(self) -> None: ...


def make_optimizer(scorer: Scorer, settings: OptimizerSettings) -> torch.optim.AdamW:
    trained = [parameter for parameter in scorer.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(
        trained, settings.learning_rate, weight_decay=settings.weight_decay, fused=True
    )


def pass_idly(engine: Engine) -> None:
    """Takes part in a pass that has no rows for this rank."""
    engine.backward(0 * engine.forward(IDLE_ROWS, 1.0).logp.sum())


def prepare_step(optimizer: torch.optim.Optimizer, learning_rate: float, max_norm: float) -> float:
    """Sets the rate and clips the gradient. Returns its norm before clipping."""
    (group,) = optimizer.param_groups
    group["lr"] = learning_rate
    return float(torch.nn.utils.clip_grad_norm_(group["params"], max_norm))


class TorchEngine:
    def __init__(self, scorer: Scorer, settings: OptimizerSettings) -> None:
        self.scorer = scorer
        self._optimizer = make_optimizer(scorer, settings)

    def forward(self, rows: Sequence[Row], temperature: float) -> Scores:
        scores: Scores = self.scorer(rows, temperature)
        return scores

    def backward(self, loss: Tensor) -> None:
        torch.autograd.backward(loss)

    def step(self, learning_rate: float, max_norm: float) -> float:
        self.scorer.revision += 1
        norm = prepare_step(self._optimizer, learning_rate, max_norm)
        if math.isfinite(norm):
            self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def save(self, folder: Path) -> None:
        state = {"model": self._trained(), "optimizer": self._optimizer.state_dict()}
        torch.save(state, folder / "engine.pt")

    def load(self, folder: Path) -> None:
        state = torch.load(folder / "engine.pt", map_location="cpu")
        self.scorer.revision += 1
        for name, tensor in self._trained().items():
            tensor.copy_(state["model"][name])
        self._optimizer.load_state_dict(state["optimizer"])

    def close(self) -> None:
        self._optimizer.state.clear()

    def _trained(self) -> dict[str, Tensor]:
        return {name: p.detach() for name, p in self.scorer.named_parameters() if p.requires_grad}


def make_engine(
    scorer: Scorer, settings: OptimizerSettings, compute: ComputeSettings = _COMPUTE
) -> Engine:
    if compute.activation_checkpointing:
        recompute_layers(scorer.model)
    if settings.engine == "torch":
        return TorchEngine(scorer, settings)
    from trimtab.training.deepspeed_engine import DeepSpeedEngine

    return DeepSpeedEngine(scorer, settings, compute)
