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
from trimtab.models.processor import is_multimodal
from trimtab.models.rope import short_context
from trimtab.models.weights import as_stored, export, gather_weights
from trimtab.utils.distributed import Ranks
from trimtab.utils.files import remove

MEMORY_SHARE = {True: 0.45, False: 0.85}
"""The share of its GPU's memory that a server takes, by whether the trainer is on that GPU too."""
# vLLM gives these no output layer of their own, and refuses weights for one.
_ALWAYS_TIED = ("gemma2", "gemma3n", "gemma3n_text")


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
        # The embeddings are untied, since on a CPU a reload skips a tied output layer.
        untie = policy.model.config.model_type not in _ALWAYS_TIED
        if self.clients and self.settings.sync == "transfer":
            self.wake()
            send = partial(transfer, clients=self.clients, gpus=self.settings.gpus)
            gather_weights(policy, lambda tensors: send(as_stored(policy.model, tensors)), untie)
            return
        # The probe checks these weights where they are used, so they are not loaded here as well.
        export(policy, self._weights, untie, verify=False)
        if not self.clients:
            urls = self.settings.servers or self._ranks.run_on_rank0(partial(self._start, policy))
            self._connect(urls)
            self._call_each_server(partial(_check_rope, short=short_context(policy.model.config)))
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
        flags += ["--language-model-only"] if is_multimodal(policy.model) else []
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


def _check_rope(client: VllmClient, short: int | None) -> None:
    if short and (context := client.model["max_model_len"]) > short:
        raise SettingsError(
            f"{client.url} takes {context} tokens, so it uses this model's long RoPE factors, and "
            f"the trainer uses the short ones. Start it with --max-model-len {short}."
        )
