"""Runs large fp32 linear layers through oneDNN on AMD CPUs, where PyTorch's default is slower."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MIN_WEIGHT_ELEMENTS = 1 << 16


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """Returns `rows @ weight.T` without gradients: [..., in] and [out, in] give [..., out]."""
    if not _should_use_onednn(weight):
        return rows @ weight.T
    output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return output


def use_onednn_linear(model: torch.nn.Module) -> None:
    """Switches the model's large linear layers to oneDNN, on a CPU where that is faster."""
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and _should_use_onednn(layer.weight):
            layer.__class__ = _Linear


class _Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        multiply = _LinearFunction.apply if torch.is_grad_enabled() else linear
        output: Tensor = multiply(input, self.weight)
        return output if self.bias is None else output + self.bias


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight)
        return linear(rows, weight)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        rows, weight = ctx.saved_tensors
        return (
            linear(grad_output, weight.T) if ctx.needs_input_grad[0] else None,
            None if rows is None else linear(grad_output.flatten(0, -2).T, rows.flatten(0, -2).T),
        )


def _should_use_onednn(weight: Tensor) -> bool:
    is_cpu_fp32 = weight.is_cpu and weight.dtype == torch.float32
    return is_cpu_fp32 and weight.numel() >= _MIN_WEIGHT_ELEMENTS and _prefers_onednn()


@cache
def _prefers_onednn() -> bool:
    with suppress(OSError):
        is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        return is_amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return False
