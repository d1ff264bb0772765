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
_MIN_SWAPPED_ELEMENTS, _SWAPPED_ROWS = 1 << 19, range(4, 33)
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_linear_pointwise")


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """Returns `rows @ weight.T` without gradients: [..., in] and [out, in] give [..., out]."""
    if not _is_large_cpu_fp32(weight):
        return rows @ weight.T
    if _prefers_onednn():
        return _onednn_linear(rows, weight)
    if rows.numel() > _MAX_FEW_ROWS * weight.shape[1]:
        return rows @ weight.T
    output = _few_rows_linear(rows.reshape(-1, weight.shape[1]), weight)
    return output.view(*rows.shape[:-1], len(weight))


def _few_rows_linear(rows: Tensor, weight: Tensor) -> Tensor:
    outputs, inputs = weight.shape
    is_tall = outputs > inputs and weight.numel() >= _MIN_SWAPPED_ELEMENTS
    if _HAS_ONEDNN and is_tall and len(rows) in _SWAPPED_ROWS and weight.is_contiguous():
        # With the operands swapped, oneDNN reads the weight in place and repacks only the rows.
        return _onednn_linear(weight, rows).T.contiguous()
    if (width := math.gcd(outputs, _MAX_SLICE_WIDTH)) < _MIN_SLICE_WIDTH:
        return rows @ weight.T
    # As a batch of slices of the weight, the product gives each thread its own slices to read.
    sliced = torch.bmm(rows.expand(outputs // width, -1, -1), weight.view(-1, width, inputs).mT)
    return sliced.transpose(0, 1).flatten(1)


def _onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return output


def use_cpu_linear(model: torch.nn.Module) -> None:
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
        return is_amd and has_avx512 and _HAS_ONEDNN
    return False
