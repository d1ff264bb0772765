"""Runs one module's `measure` on JSON arguments, and prints its result with the peak memory.

The peak is the GPU's if the module used one, and otherwise the process's.
"""

import json
import re
import sys
from importlib import import_module
from pathlib import Path

import torch

result = import_module(f"speed.{sys.argv[1]}").measure(**json.loads(sys.argv[2]))
# Unlike getrusage, this does not count what the parent held before the exec.
peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
used = torch.cuda.max_memory_allocated() if torch.cuda.is_initialized() else int(peak[1]) << 10
print(json.dumps(result | {"peak_gb": used / 2**30}))
