"""The DeepSpeed engine, on one process."""

import logging
import math
import os
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trimtab.episodes import Row
from trimtab.policy.scoring import Scorer, Scores
from trimtab.training.engine import make_optimizer, prepare_step
from trimtab.training.settings import OptimizerSettings

_TAG = "deepspeed"


class DeepSpeedEngine:
    def __init__(self, scorer: Scorer, settings: OptimizerSettings) -> None:
        self.scorer = scorer
        self._engine = _start_deepspeed(scorer.model.device).initialize(
            model=scorer,
            optimizer=make_optimizer(scorer, settings),
            config={
                "train_micro_batch_size_per_gpu": 1,
                # Micro-batches vary in number, so `step` marks the boundary, not a counter.
                "managed_gradient_accumulation": False,
                # DeepSpeed's own clipping would apply a gradient that is not finite.
                "gradient_clipping": 0.0,
            },
        )[0]
        self._engine.enable_backward_allreduce = False  # One process has nobody to average with.
        scorer.eval()

    def forward(self, rows: Sequence[Row], temperature: float) -> Scores:
        scores: Scores = self._engine(rows, temperature)
        return scores

    def backward(self, loss: Tensor) -> None:
        self._engine.backward(loss)

    def step(self, learning_rate: float, max_norm: float) -> float:
        norm = prepare_step(self._engine.optimizer, learning_rate, max_norm)
        if math.isfinite(norm):
            self._engine.step()
        self._engine.zero_grad()
        return norm

    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(str(folder), tag=_TAG, save_latest=False)

    def load(self, folder: Path) -> None:
        loaded, _ = self._engine.load_checkpoint(str(folder), tag=_TAG)
        if loaded is None:  # DeepSpeed only warns.
            raise FileNotFoundError(f"{folder} holds no DeepSpeed checkpoint")

    def close(self) -> None:
        self._engine.destroy()


def _start_deepspeed(device: torch.device) -> Any:
    """Imports DeepSpeed and gives it a process group of one that listens on loopback only."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(DS_ACCELERATOR=device.type, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    # Otherwise the first start on a CPU compiles a C++ op, and a kill leaves its lock behind.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    backend = "nccl" if device.type == "cuda" else "gloo"
    if not torch.distributed.is_initialized():
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    deepspeed.init_distributed(backend)
    return deepspeed
