"""The machine's rate of fp32 matrix products: PyTorch's, on large square matrices."""

import time

import torch

_SIZE, _REPEATS = 2048, 30


def measure() -> dict[str, float]:
    left, right, out = torch.randn(3, _SIZE, _SIZE)
    seconds = []
    for _ in range(_REPEATS):
        started = time.perf_counter()
        torch.mm(left, right, out=out)
        seconds.append(time.perf_counter() - started)
    rate = 2 * _SIZE**3 / sorted(seconds)[_REPEATS // 2]
    return {"gflops": rate / 1e9, "threads": torch.get_num_threads()}
