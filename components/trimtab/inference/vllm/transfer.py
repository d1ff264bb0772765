"""Sends weights to vLLM by CUDA IPC, so that each server reads them from its GPU's memory."""

import base64
import pickle
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from trimtab.inference.vllm.client import VllmClient
from trimtab.models.weights import Tensors

_BUCKET_BYTES = 1 << 30


def transfer(tensors: Tensors, clients: Sequence[VllmClient], gpus: Sequence[int]) -> None:
    """Sends named tensors to each server, while it is paused. `gpus` has each server's GPU."""
    with ExitStack() as pauses:
        for client in clients:
            pauses.enter_context(client.paused())
            client.call("/start_weight_update")
        for bucket in buckets(tensors, _BUCKET_BYTES):
            for client, gpu in zip(clients, gpus, strict=True):
                on_gpu = {name: tensor.to(f"cuda:{gpu}") for name, tensor in bucket.items()}
                torch.cuda.synchronize(gpu)
                gpu_uuid = str(torch.cuda.get_device_properties(gpu).uuid)
                client.call("/update_weights", {"update_info": update_info(on_gpu, gpu_uuid)})
        for client in clients:
            client.call("/finish_weight_update")
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()


def buckets(tensors: Tensors, limit: int) -> Iterator[dict[str, Tensor]]:
    """Copies the tensors into buckets, each of which ends once it holds `limit` bytes."""
    bucket: dict[str, Tensor] = {}
    for name, tensor in tensors:
        bucket[name] = tensor.clone(memory_format=torch.contiguous_format)
        if sum(each.nbytes for each in bucket.values()) >= limit:
            yield bucket
            bucket = {}
    if bucket:
        yield bucket


def update_info(tensors: Mapping[str, Tensor], gpu_uuid: str) -> dict[str, Any]:
    """Builds the `update_info` of a request, with the IPC handles of tensors on one GPU."""
    handles = [{gpu_uuid: reduce_tensor(tensor)[1]} for tensor in tensors.values()]
    return {
        "names": list(tensors),
        "dtype_names": [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
        "shapes": [list(each.shape) for each in tensors.values()],
        "ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode(),
    }
