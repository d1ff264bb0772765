"""Measures the rate of large matrix products: in fp32 on a CPU, and in bf16 on a GPU."""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

import torch

from speed.random_models import synchronize
from trimtab.models.kernels.cpu_linear import linear
from trimtab.utils.runtime import keep_freed_memory

_REPEATS = 30


def measure(device: str = "cpu") -> dict[str, Any]:
    """On a CPU, the rate is that of the faster of `torch.mm` and Trimtab's kernel."""
    if device == "cuda":
        matrices = torch.randn(2, 8192, 8192, device=device, dtype=torch.bfloat16)
        return {"gflops": _gflops(torch.mm, matrices), "device": torch.cuda.get_device_name()}
    keep_freed_memory()
    rates = [_gflops(multiply, torch.randn(2, 2048, 2048)) for multiply in (torch.mm, linear)]
    return {"gflops": max(rates), "threads": torch.get_num_threads()}


def _gflops(multiply: Callable[..., object], matrices: torch.Tensor) -> float:
    seconds = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        multiply(*matrices)
        synchronize()
        seconds.append(time.perf_counter() - started)
    return 2 * matrices.shape[1] ** 3 / median(seconds) / 1e9
