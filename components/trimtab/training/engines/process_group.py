"""Sets up torch.distributed from the variables that torchrun and DeepSpeed's launcher set."""

import os
import socket
import threading
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from trimtab.errors import SettingsError
from trimtab.utils.distributed import Ranks, Value
from trimtab.utils.processes import GRACE_SECONDS

# A rank may wait a long time for another's episodes. `PeerWatchdog` detects a dead rank instead.
_NO_TIMEOUT = timedelta(days=365)


class TorchRanks(Ranks):
    """Implements `Ranks` on torch.distributed. It uses gloo, so objects take no GPU memory."""

    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, self._group)
        values[self.rank] = value
        return values

    def new_group(self) -> Ranks:
        return TorchRanks()


class PeerWatchdog:
    """Exits this rank when the next one dies, so that a whole job ends even if stuck in NCCL."""

    def __init__(self) -> None:
        self.is_cut = threading.Event()
        self._group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
        if dist.get_world_size() > 1:
            threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        try:
            dist.recv(torch.zeros(1), (dist.get_rank() + 1) % dist.get_world_size(), self._group)
        except RuntimeError:
            self.is_cut.set()
            time.sleep(GRACE_SECONDS)  # The main thread may still report the cause.
            os._exit(1)


def join(device: torch.device, file_url: str | None) -> TorchRanks:
    """Joins the process group that RANK, LOCAL_RANK and WORLD_SIZE describe.

    Args:
        device: Selects the backend. With CUDA, each rank takes the GPU of its LOCAL_RANK.
        file_url: A rendezvous file, for ranks on one machine, which then bind to loopback only.
            Without it, MASTER_ADDR and MASTER_PORT are used.
    """
    if device.type == "cuda":
        if (gpu := int(os.environ["LOCAL_RANK"])) >= (count := torch.cuda.device_count()):
            raise SettingsError(f"Each process needs a GPU of its own, and there are {count}.")
        torch.cuda.set_device(gpu)
    if file_url:
        _stay_on_loopback()
    dist.init_process_group(
        backend_for(device),
        init_method=file_url or "env://",
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    return TorchRanks()


def init_single_process_group(device: torch.device) -> None:
    """Creates a group of one process if there is no group yet, since DeepSpeed needs one."""
    if not dist.is_initialized():
        _stay_on_loopback()
        dist.init_process_group(backend_for(device), store=dist.HashStore(), rank=0, world_size=1)


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def _stay_on_loopback() -> None:
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
