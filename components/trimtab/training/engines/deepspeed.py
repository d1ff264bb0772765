"""The DeepSpeed engine: ZeRO, bf16 with fp32 master weights, and offload."""

import logging
import math
import os
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trimtab.episodes import Row
from trimtab.models.logprobs import LogprobModel, TokenLogprobs
from trimtab.models.settings import ComputeSettings
from trimtab.training.engines.base import make_optimizer, prepare_step
from trimtab.training.engines.process_group import backend_for, init_single_process_group
from trimtab.training.settings import OptimizerSettings
from trimtab.utils.runtime import skip_optional_import

_TAG = "deepspeed"
_MAX_BUCKET = 200_000_000


class _OneOutput(torch.nn.Module):
    """Stacks the log-probabilities and entropies into one output.

    ZeRO-3 hooks each output, and the ranks deadlock if their losses read different ones.
    """

    def __init__(self, logprob_model: LogprobModel) -> None:
        super().__init__()
        # This attribute's name starts every parameter key in a checkpoint, so it must not change.
        self.scorer = logprob_model

    def forward(self, rows: Sequence[Row], temperature: float) -> tuple[Tensor, Tensor]:
        logp, entropy, mask = self.scorer.forward(rows, temperature)
        return torch.stack([logp, entropy]), mask


class DeepSpeedEngine:
    """Trains with DeepSpeed, in one process or sharded over several."""

    def __init__(
        self, logprob_model: LogprobModel, settings: OptimizerSettings, compute: ComputeSettings
    ) -> None:
        self.logprob_model = logprob_model
        self._stage = compute.zero_stage(logprob_model.ranks.size)
        # Only these keep gradients on their own rank until the step.
        is_plain_bf16 = (compute.precision, compute.zero, compute.offload) == ("bf16", 1, "none")
        self.can_zero_grad = not self._stage or is_plain_bf16
        self._has_frozen = not all(each.requires_grad for each in logprob_model.parameters())
        deepspeed = _start_deepspeed(logprob_model.model.device)
        config = _config(self._stage, compute, sum(p.numel() for p in logprob_model.parameters()))
        with redirect_stdout(None):  # In bf16 it prints its memory use.
            self._engine = deepspeed.initialize(
                model=_OneOutput(logprob_model),
                optimizer=make_optimizer(logprob_model, settings),
                config=config,
            )[0]
        if not self._stage:
            self._engine.enable_backward_allreduce = False  # There is only one rank.
        if self._stage == 3:
            # Gathered once a pass, since ranks project different numbers of chunks through it.
            for parameter in logprob_model.head_parameters():
                for caller in (self._engine.module, logprob_model):
                    deepspeed.zero.register_external_parameter(caller, parameter)

    def forward(self, rows: Sequence[Row], temperature: float) -> TokenLogprobs:
        (logp, entropy), mask = self._engine(rows, temperature)
        return TokenLogprobs(logp, entropy, mask)

    def backward(self, loss: Tensor) -> None:
        # DeepSpeed averages over the ranks, but their parts of the loss must be summed.
        self._engine.backward(loss * self.logprob_model.ranks.size)

    def step(self, learning_rate: float, max_norm: float) -> float:
        self.logprob_model.revision += 1
        optimizer = self._engine.optimizer
        if not self._stage:  # Here DeepSpeed's own clipping would apply a NaN.
            if math.isfinite(norm := prepare_step(optimizer, learning_rate, max_norm)):
                self._engine.step()
            self._engine.zero_grad()
            return norm
        optimizer.clip_grad = max_norm
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        is_taken = self._engine.was_step_applied()
        return float(self._engine.get_global_grad_norm()) if is_taken else math.nan

    def zero_grad(self) -> None:
        self._engine.optimizer.zero_grad()

    def save(self, folder: Path) -> None:
        self._engine.save_checkpoint(
            str(folder), _TAG, save_latest=False, exclude_frozen_parameters=self._has_frozen
        )

    def load(self, folder: Path) -> None:
        self.logprob_model.revision += 1
        loaded, _ = self._engine.load_checkpoint(
            str(folder), _TAG, load_module_strict=not self._has_frozen
        )
        if loaded is None:  # DeepSpeed only warns.
            raise FileNotFoundError(f"{folder} holds no DeepSpeed checkpoint")

    def close(self) -> None:
        self._engine.destroy()


def _config(stage: int, compute: ComputeSettings, parameters: int) -> dict[str, Any]:
    bucket = min(2 * parameters, _MAX_BUCKET)  # The default takes gigabytes, whatever the model.
    zero: dict[str, Any] = {
        "stage": stage,
        "overlap_comm": False,
        "reduce_bucket_size": bucket,
        "allgather_bucket_size": bucket,
    }
    in_memory = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    if compute.offload != "none":
        zero["offload_optimizer"] = in_memory
    if compute.offload == "all":
        zero["offload_param"] = in_memory
    return {
        "train_micro_batch_size_per_gpu": 1,
        # Micro-batches vary in number, so `step` marks the boundary, not a counter.
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0,  # `step` sets it.
        "bf16": {"enabled": compute.precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # DeepSpeed's own would have to be compiled.
    }


def _start_deepspeed(device: torch.device) -> Any:
    init_single_process_group(device)
    os.environ["DS_ACCELERATOR"] = device.type
    os.environ.setdefault("LOCAL_RANK", "0")
    with skip_optional_import("mlflow"):  # Only its autotuner uses MLflow.
        import deepspeed

    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", "`torch.distributed.*is deprecated", FutureWarning)
    # Otherwise the first start on a CPU compiles a C++ op, and a kill leaves its lock behind.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(backend_for(device))
    return deepspeed
