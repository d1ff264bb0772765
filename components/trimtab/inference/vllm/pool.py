"""Manages the vLLM servers of one stage. Only rank 0 controls them, and every rank samples."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch

from trimtab.errors import SettingsError
from trimtab.inference.settings import SamplerSettings
from trimtab.inference.vllm.client import VllmClient
from trimtab.inference.vllm.process import VllmProcess
from trimtab.inference.vllm.transfer import transfer
from trimtab.models.policy import Policy
from trimtab.models.weights import export, gather_weights
from trimtab.utils.distributed import Ranks
from trimtab.utils.files import remove

MEMORY_SHARE = {True: 0.45, False: 0.85}
"""The share of its GPU's memory that a server takes, by whether the trainer is on that GPU too."""


class ServerPool:
    """Starts or connects to the servers on first use, and sends them weights.

    Args:
        settings: The `sampler` section.
        max_total_tokens: The most tokens that a prompt and its reply can have.
        weights: The folder through which weights are sent. Closing the pool removes it.
        logs: The folder for the logs of the servers that it starts.
        ranks: The trainer's processes, which must all make the same calls.
    """

    def __init__(
        self,
        settings: SamplerSettings,
        max_total_tokens: int,
        weights: Path,
        logs: Path,
        ranks: Ranks,
    ) -> None:
        self.settings, self.clients = settings, list[VllmClient]()
        self._max_total_tokens, self._weights, self._logs, self._ranks = (
            max_total_tokens,
            weights,
            logs,
            ranks,
        )
        self._shares_gpu = settings.shares_gpu(ranks.size)
        self._cleanup = ExitStack()
        if ranks.is_main_process:
            self._cleanup.callback(remove, weights)

    def load(self, policy: Policy) -> None:
        """Gives every server the policy's weights, and leaves it awake."""
        if self.clients and self.settings.sync == "transfer":
            self.wake()
            gather_weights(
                policy, partial(transfer, clients=self.clients, gpus=self.settings.gpus), True
            )
            return
        # The embeddings are untied, since on a CPU a reload skips a tied output layer.
        export(policy, self._weights, untie=True)
        if not self.clients:
            urls = self.settings.servers or self._ranks.run_on_rank0(partial(self._start, policy))
            self._connect(urls)
            if not self.settings.servers:
                return
        self.wake()
        self._call_each_server(lambda client: client.reload(self._weights))

    def sleep(self) -> None:
        if self._shares_gpu:
            self._call_each_server(VllmClient.sleep)

    def wake(self) -> None:
        if self._shares_gpu:
            self._ranks.run_and_gather(torch.cuda.empty_cache)
            self._call_each_server(VllmClient.wake)

    def close(self) -> None:
        self._cleanup.close()

    def _call_each_server(self, call: Callable[[VllmClient], object]) -> None:
        def call_all() -> None:
            with ThreadPoolExecutor(len(self.clients)) as pool:
                list(pool.map(call, self.clients))

        self._ranks.run_on_rank0(call_all)

    def _start(self, policy: Policy) -> tuple[str, ...]:
        settings, dtype = self.settings, str(policy.model.dtype).removeprefix("torch.")
        flags = [f"--dtype={dtype}", f"--max-model-len={self._max_total_tokens}"]
        if policy.model.device.type == "cuda":
            if max(settings.gpus) >= (count := torch.cuda.device_count()):
                raise SettingsError(f"sampler.gpus: PyTorch finds {count}, counted from 0.")
            torch.cuda.empty_cache()
            flags.append(f"--gpu-memory-utilization={MEMORY_SHARE[self._shares_gpu]}")
            flags += ["--enable-sleep-mode"] if self._shares_gpu else []
        elif settings.sync == "transfer":
            raise SettingsError("sampler.sync: transfer needs GPUs. Use reload.")
        if settings.sync == "transfer":
            flags.append('--weight-transfer-config={"backend": "ipc"}')
        processes = []
        for gpu in settings.gpus:
            log = self._logs / f"vllm-{gpu}.log"
            processes.append(VllmProcess(settings, self._weights, flags, gpu, log))
            self._cleanup.callback(processes[-1].close)
        for process in processes:
            process.wait_until_up()
            if settings.sync == "transfer":
                process.client.call("/init_weight_transfer_engine", {"init_info": {}})
        return tuple(process.client.url for process in processes)

    def _connect(self, urls: tuple[str, ...]) -> None:
        settings = self.settings
        hint = "" if settings.servers else f" See {self._logs / 'vllm-*.log'}."
        clients = (VllmClient(url, settings.timeout, hint) for url in urls)
        self.clients = [self._cleanup.enter_context(closing(client)) for client in clients]
        self._call_each_server(partial(check_length, max_total_tokens=self._max_total_tokens))


def check_length(client: VllmClient, max_total_tokens: int) -> None:
    """Raises a SettingsError if the longest prompt and reply exceed the server's context."""
    if (context := client.model["max_model_len"]) < max_total_tokens:
        raise SettingsError(
            f"{client.url} takes {context} tokens, but a prompt and its reply may have "
            f"{max_total_tokens}. Raise its --max-model-len."
        )
