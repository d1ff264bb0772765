"""Manages the vLLM servers of one stage. Only rank 0 controls them, and every rank samples."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from weakref import ref

import torch
from transformers import PreTrainedModel

from trimtab.errors import SettingsError
from trimtab.inference.settings import SamplerSettings
from trimtab.inference.vllm.client import IMAGE_FLAGS, VllmClient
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
        self._cleanup, self._servers = ExitStack(), ExitStack()
        if ranks.is_main_process:
            self._cleanup.callback(remove, weights)
        self._cleanup.enter_context(self._servers)
        self._loaded: ref[PreTrainedModel] | None = None
        self._has_restarted = False

    def load(self, policy: Policy) -> None:
        """Gives every server the policy's weights, and leaves it awake."""
        is_same_model = self._loaded is not None and self._loaded() is policy.model
        if fault := _reload_fault(policy.model, is_same_model):
            self._stop_servers(policy, fault)
        self._loaded = ref(policy.model)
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

    def _stop_servers(self, policy: Policy, fault: str) -> None:
        """Stops any servers, so that new ones start on weights that a reload would get wrong."""
        if self.settings.servers:
            raise SettingsError(
                f"sampler.servers: {fault}. Let Trimtab start the servers, or sample locally."
            )
        if self.clients and not self._has_restarted:
            self._has_restarted = True
            policy.logprob_model.callback.on_message(
                f"The servers restart to take new weights, which is slow, because {fault}."
            )
        self._servers.close()
        self.clients = []

    def _call_each_server(self, call: Callable[[VllmClient], object]) -> None:
        def call_all() -> None:
            with ThreadPoolExecutor(len(self.clients)) as pool:
                list(pool.map(call, self.clients))

        self._ranks.run_on_rank0(call_all)

    def _start(self, policy: Policy) -> tuple[str, ...]:
        settings, dtype = self.settings, str(policy.model.dtype).removeprefix("torch.")
        flags = [f"--dtype={dtype}", f"--max-model-len={self._max_total_tokens}"]
        if policy.chat_tokenizer.image_processor:
            flags += [*IMAGE_FLAGS, '--limit-mm-per-prompt={"video": 0}']
        elif is_multimodal(policy.model):
            flags.append("--language-model-only")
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
            self._servers.callback(processes[-1].close)
        for process in processes:
            process.wait_until_up()
            if settings.sync == "transfer":
                process.client.call("/init_weight_transfer_engine", {"init_info": {}})
        return tuple(process.client.url for process in processes)

    def _connect(self, urls: tuple[str, ...]) -> None:
        settings = self.settings
        hint = "" if settings.servers else f" See {self._logs / 'vllm-*.log'}."
        clients = (VllmClient(url, settings.timeout, hint) for url in urls)
        self.clients = [self._servers.enter_context(closing(client)) for client in clients]
        self._call_each_server(partial(check_length, max_total_tokens=self._max_total_tokens))


def check_length(client: VllmClient, max_total_tokens: int) -> None:
    """Raises a SettingsError if the longest prompt and reply exceed the server's context."""
    if (context := client.model["max_model_len"]) < max_total_tokens:
        raise SettingsError(
            f"{client.url} takes {context} tokens, but a prompt and its reply may have "
            f"{max_total_tokens}. Raise its --max-model-len."
        )


def _reload_fault(model: PreTrainedModel, is_same_model: bool) -> str | None:
    """Says why a running vLLM 0.32 cannot take these weights, or returns None if it can.

    Args:
        model: The model whose weights are to be sent.
        is_same_model: Whether the servers already have its frozen weights.
    """
    parameters = dict(model.named_parameters())
    if model.config.model_type == "gpt_oss":
        changed = [name for name, each in parameters.items() if each.requires_grad]
        if not is_same_model or any(".experts." in each or "sinks" in each for each in changed):
            return "vLLM does not reload the experts and attention sinks of gpt-oss"
    elif model.device.type == "cpu" and any(".experts." in name for name in parameters):
        return "vLLM on a CPU does not repack the experts that it reloads"
    return None


def _check_rope(client: VllmClient, short: int | None) -> None:
    if short and (context := client.model["max_model_len"]) > short:
        raise SettingsError(
            f"{client.url} takes {context} tokens, so it uses this model's long RoPE factors, and "
            f"the trainer uses the short ones. Start it with --max-model-len {short}."
        )
