"""Chooses the matrix product of large fp32 linear layers on a CPU, where the default is slow.

PyTorch's default is MKL. It divides a product with few rows badly among threads, and on AMD
processors it does not use AVX-512, which oneDNN does.
"""

import math
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MIN_WEIGHT_ELEMENTS = 1 << 16
_MAX_FEW_ROWS = 64
_MIN_SLICE_WIDTH, _MAX_SLICE_WIDTH = 16, 64


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """Returns `rows @ weight.T` without gradients: [..., in] and [out, in] give [..., out]."""
    if not _is_large_cpu_fp32(weight):
        return rows @ weight.T
    if _prefers_onednn():
        output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
        return output
    outputs, inputs = weight.shape
    width = math.gcd(outputs, _MAX_SLICE_WIDTH)
    if rows.numel() > _MAX_FEW_ROWS * inputs or width < _MIN_SLICE_WIDTH:
        return rows @ weight.T
    # As a batch of slices of the weight, the product gives each thread its own slices to read.
    slices = weight.view(-1, width, inputs).mT
    sliced = torch.bmm(rows.reshape(1, -1, inputs).expand(outputs // width, -1, -1), slices)
    return sliced.transpose(0, 1).reshape(*rows.shape[:-1], outputs)


def use_onednn_linear(model: torch.nn.Module) -> None:
    """Switches the model's large fp32 linear layers on a CPU to `linear`."""
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and _is_large_cpu_fp32(layer.weight):
            layer.__class__ = _Linear


class _Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() and not _prefers_onednn():
            return super().forward(input)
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


def _is_large_cpu_fp32(weight: Tensor) -> bool:
    is_cpu_fp32 = weight.is_cpu and weight.dtype == torch.float32
    return is_cpu_fp32 and weight.numel() >= _MIN_WEIGHT_ELEMENTS


@cache
def _prefers_onednn() -> bool:
    with suppress(OSError):
        is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
        return is_amd and has_avx512 and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return False
