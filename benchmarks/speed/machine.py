"""Measures the fp32 rate of large matrix products, by `torch.mm` and by Trimtab's kernel."""

import time
from collections.abc import Callable
from statistics import median

import torch

from trimtab.models.kernels.onednn_linear import linear
from trimtab.utils.runtime import keep_freed_memory

_SIZE, _REPEATS = 2048, 30


def measure() -> dict[str, float]:
    keep_freed_memory()
    stock, own = _gflops(torch.mm), _gflops(linear)
    return {"gflops": stock, "best_gflops": max(stock, own), "threads": torch.get_num_threads()}


def _gflops(multiply: Callable[..., object]) -> float:
    left, right = torch.randn(2, _SIZE, _SIZE)
    seconds = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        multiply(left, right)
        seconds.append(time.perf_counter() - started)
    return 2 * _SIZE**3 / median(seconds) / 1e9
