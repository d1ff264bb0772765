"""vLLM's own weight transfer, by CUDA IPC: a server reads the tensors from its GPU's memory."""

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

_BYTES_AT_ONCE = 1 << 30


def transfer(tensors: Tensors, clients: Sequence[VllmClient], gpus: Sequence[int]) -> None:
    with ExitStack() as pauses:
        for client in clients:
            pauses.enter_context(client.paused())
            client.call("/start_weight_update")
        for bucket in buckets(tensors, _BYTES_AT_ONCE):
            for client, gpu in zip(clients, gpus, strict=True):
                there = {name: tensor.to(f"cuda:{gpu}") for name, tensor in bucket.items()}
                torch.cuda.synchronize(gpu)
                card = str(torch.cuda.get_device_properties(gpu).uuid)
                client.call("/update_weights", {"update_info": describe(there, card)})
        for client in clients:
            client.call("/finish_weight_update")
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()


def buckets(tensors: Tensors, limit: int) -> Iterator[dict[str, Tensor]]:
    bucket: dict[str, Tensor] = {}
    for name, tensor in tensors:
        bucket[name] = tensor.clone(memory_format=torch.contiguous_format)
        if sum(each.nbytes for each in bucket.values()) >= limit:
            yield bucket
            bucket = {}
    if bucket:
        yield bucket


def describe(tensors: Mapping[str, Tensor], card: str) -> dict[str, Any]:
    handles = [{card: reduce_tensor(tensor)[1]} for tensor in tensors.values()]
    return {
        "names": list(tensors),
        "dtype_names": [str(each.dtype).removeprefix("torch.") for each in tensors.values()],
        "shapes": [list(each.shape) for each in tensors.values()],
        "ipc_handles_pickled": base64.b64encode(pickle.dumps(handles)).decode(),
    }
