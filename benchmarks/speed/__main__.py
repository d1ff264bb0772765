"""Runs one module's `measure` on JSON arguments, and prints its result with the peak memory."""

import json
import re
import sys
from importlib import import_module
from pathlib import Path

result = import_module(f"speed.{sys.argv[1]}").measure(**json.loads(sys.argv[2]))
# Unlike getrusage, this does not count what the parent held before the exec.
peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
print(json.dumps(result | {"peak_gb": int(peak[1]) / 2**20}))
