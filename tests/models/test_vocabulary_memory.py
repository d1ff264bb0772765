import subprocess
import sys

import pytest

# In a process of its own, since the allocator's settings cannot be undone.
JOB = """
import numpy as np, psutil, torch
from trimtab.models.kernels.chunked_logprobs import OutputHead, chunked_logprobs
from trimtab.utils.runtime import keep_freed_memory

keep_freed_memory()
count, targets = 1600, np.random.default_rng(0).integers(256, size=1600)
for vocabulary in (4096, 131072):
    head, states = OutputHead(torch.nn.Linear(16, vocabulary)), torch.randn(count, 16)
    logp, entropy = chunked_logprobs(head, states, np.arange(count), targets, 1.0)
    (logp + entropy).sum().backward()
    print(psutil.Process().memory_info().rss >> 20)
"""


@pytest.mark.slow
def test_the_heap_does_not_grow_with_the_number_of_vocabulary_slices():
    small, large = map(int, subprocess.check_output([sys.executable, "-c", JOB]).split()[-2:])
    assert large - small < 100  # All logits would be 800 MB, and the weight is 8 MB.
