"""Large fp32 products through oneDNN, on processors where PyTorch's default, MKL, is the slower."""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_LARGE = 1 << 16


def linear(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, without gradients."""
    if not _is_worth_it(weight):
        return rows @ weight.T
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, None, "none", [], "")
    return product


def use_onednn_linear(model: torch.nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and _is_worth_it(layer.weight):
            layer.__class__ = _Linear


class _Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        multiply = _Product.apply if torch.is_grad_enabled() else linear
        product: Tensor = multiply(input, self.weight)
        return product if self.bias is None else product + self.bias


class _Product(torch.autograd.Function):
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


def _is_worth_it(weight: Tensor) -> bool:
    is_plain = weight.is_cpu and weight.dtype == torch.float32
    return is_plain and weight.numel() >= _LARGE and _prefers_onednn()


@cache
def _prefers_onednn() -> bool:
    with suppress(OSError):
        is_amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        return is_amd and hasattr(torch.ops.mkldnn, "_linear_pointwise")
    return False
