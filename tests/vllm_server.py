"""Starts the CPU build's own API server, which has no `vllm serve`, with vLLM imported only once.

vLLM starts a fresh interpreter to inspect a model's class and another for its engine, because a
process that has used CUDA cannot fork. There is no CUDA here.
"""

import gc
import multiprocessing
import os
import socket
from contextlib import suppress


def close_http_port():
    """A forked engine that kept the port would leave a killed server's clients waiting."""
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208
        with suppress(OSError):
            inherited = socket.socket(fileno=descriptor)
            if inherited.family == socket.AF_INET:
                os.dup2(os.open(os.devnull, os.O_RDONLY), descriptor)
            inherited.detach()


if __name__ == "__main__":
    gc.disable()
    from vllm.entrypoints.launchers.api_server.entry import main
    from vllm.model_executor.models import registry
    from vllm.v1.engine import utils

    gc.freeze()
    gc.set_threshold(100_000)
    gc.enable()
    registry._run_in_subprocess = lambda inspect: inspect()
    utils.get_mp_context = lambda: multiprocessing.get_context("fork")
    os.register_at_fork(after_in_child=close_http_port)
    main()
