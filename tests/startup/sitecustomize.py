"""Runs first in each Python process that the tests start, such as DVC's and the servers'.

Those processes mostly import, and collecting garbage is a tenth of that.
"""

import atexit
import gc

gc.set_threshold(20_000)
atexit.register(gc.freeze)
