"""Runs `trimtab serve`: loads a model into vLLM or the local sampler, and follows its alias."""

import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

from transformers import AutoConfig

from trimtab.chat.served_template import served_template, tool_parser
from trimtab.chat.settings import PromptSettings
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.errors import TrimtabError
from trimtab.inference.base import Sampler
from trimtab.inference.local import local_sampler
from trimtab.inference.settings import SamplerSettings
from trimtab.inference.vllm.client import IMAGE_FLAGS, VllmClient
from trimtab.inference.vllm.process import server_command, server_environment
from trimtab.inference.vllm.sampler import FixedVllmSampler
from trimtab.models.card import ModelCard
from trimtab.models.loading import load_chat_tokenizer
from trimtab.models.policy import Policy
from trimtab.models.rope import short_context
from trimtab.models.settings import ComputeSettings
from trimtab.rollout.actors import ModelActor
from trimtab.rollout.settings import RolloutSettings
from trimtab.serving.app import Session
from trimtab.serving.batching import Batcher
from trimtab.serving.chat_model import ChatModel
from trimtab.serving.deployment import DeployedSession, ReplyLimits
from trimtab.serving.protocol import ApiError
from trimtab.serving.relay import Relay, relays_by_model
from trimtab.serving.server import ApiServer, listen
from trimtab.utils.processes import ManagedProcess
from trimtab.utils.settings import Endpoint

KEY_VARIABLE = "TRIMTAB_API_KEY"
_POLL_SECONDS = 0.2
# These flags configure vLLM's own HTTP server or chat route, so they need it to face the clients.
_FRONT_END_FLAGS = (
    *("--api-key", "--ssl-", "--host", "--port", "--uds", "--root-path", "--middleware"),
    *("--allow-credentials", "--allowed-origins", "--allowed-methods", "--allowed-headers"),
    *("--served-model-name", "--lora-modules", "--chat-template", "--default-chat-template"),
    *("--tool-call-parser", "--reasoning-parser", "--generation-config", "--override-generation"),
    "--config",
)


@dataclass(frozen=True)
class Service:
    """A server that follows a registry alias."""

    vllm: SamplerSettings | None
    """How to start vLLM, or None for the local sampler."""
    flags: Sequence[str]
    """The user's flags for vLLM, which override Trimtab's."""
    compute: ComputeSettings
    temperature: float
    """The temperature of a request that sets none."""
    forward: Mapping[str, str]
    endpoints: Mapping[str, Endpoint]
    name: str
    host: str
    port: int
    log: Callable[[str], object]
    part: str | None = None
    """The part whose reply format to serve, for a model that was trained on a mixture."""

    def run(self, locate: Callable[[], Path], every: float | None) -> NoReturn:
        """Serves until the process is stopped.

        Args:
            locate: Returns the folder to serve, and downloads it if necessary.
            every: The seconds between checks for a new folder, or None for no checks.
        """
        folder, previous, broken = locate(), None, set[Path]()
        while True:
            is_up = False
            try:
                with self._serving(folder) as server:
                    is_up = True
                    self.log(f"Serving '{self.name}' at http://{self.host}:{self.port}/v1")
                    newer = self._wait_for_new_version(server, locate, every, folder, broken)
                    previous, folder = folder, newer
                    self.log("The alias has moved. Restarting.")
            except TrimtabError as error:
                if is_up or previous is None:
                    raise
                self.log(f"{error} Going back to the version before.")
                broken.add(folder)
                folder, previous = previous, None

    def _wait_for_new_version(
        self,
        server: ManagedProcess | None,
        locate: Callable[[], Path],
        every: float | None,
        served: Path,
        broken: set[Path],
    ) -> Path:
        """Returns the next folder, which is downloaded while the server still answers."""
        last_check = time.monotonic()
        while not server or server.exit_code is None:
            time.sleep(_POLL_SECONDS)
            if every and time.monotonic() - last_check > every:
                try:
                    with suppress(FileNotFoundError):
                        os.utime(served)  # So that it is not pruned: it may be needed again.
                    if (folder := locate()) not in (served, *broken):
                        return folder
                except (TrimtabError, OSError) as error:
                    self.log(f"Cannot check for a new version. {error}")
                last_check = time.monotonic()
        raise TrimtabError(f"vLLM ended, with exit code {server.exit_code}. Its log is above.")

    @contextmanager
    def _serving(self, folder: Path) -> Iterator[ManagedProcess | None]:
        """Serves one model. It yields vLLM's process, if there is one."""
        listen(self.host, self.port).close()  # Fail now, since loading takes long.
        card = self._card(folder)
        if not self.vllm:
            with self._serving_locally(folder, card):
                yield None
            return
        chat_tokenizer = load_chat_tokenizer(folder, card.prompt)
        if cause := self._why_vllm_alone():
            self.log(f"Because of {cause}, vLLM answers by itself, with its own APIs.")
            with self._vllm(self.vllm, folder, chat_tokenizer, self.host, self.port) as process:
                yield process
            return
        with listen("127.0.0.1", 0) as free:
            port = free.getsockname()[1]
        with (
            self._vllm(self.vllm, folder, chat_tokenizer, "127.0.0.1", port) as process,
            closing(VllmClient(f"http://127.0.0.1:{port}", self.vllm.timeout)) as client,
        ):
            sampler = FixedVllmSampler(client, chat_tokenizer, self.vllm.concurrency)
            limits = ReplyLimits(client.model["max_model_len"], client.model["max_model_len"])
            relay = Relay("vLLM", f"{client.url}/v1", trust_env=False)
            with self._apis(card.prompt, chat_tokenizer, sampler, limits, relay):
                yield process

    def _card(self, folder: Path) -> ModelCard:
        """A mixture needs no `part` if its parts agree on how replies are written."""
        card = ModelCard.read(folder)
        parts = [card.for_part(name, "--part") for name in card.parts]
        if self.part or len({(each.prompt.format, each.prompt.thinking) for each in parts}) != 1:
            return card.for_part(self.part, "--part")
        return max(parts, key=lambda each: each.settings["rollout"]["max_reply_tokens"])

    def _why_vllm_alone(self) -> str | None:
        flags = (flag.partition("=")[0].replace("_", "-") for flag in self.flags)
        found = next((flag for flag in flags if flag.startswith(_FRONT_END_FLAGS)), None)
        cause = found or ("VLLM_API_KEY" if os.environ.get("VLLM_API_KEY") else None)
        if cause and os.environ.get(KEY_VARIABLE):
            raise TrimtabError(
                f"With {cause}, vLLM answers by itself, and would not check {KEY_VARIABLE}."
            )
        return cause

    @contextmanager
    def _serving_locally(self, folder: Path, card: ModelCard) -> Iterator[None]:
        policy = Policy.load(folder, card.prompt, self.compute)
        config, trained = policy.model.config, RolloutSettings(**card.settings.get("rollout", {}))
        longest = getattr(config.get_text_config(), "max_position_embeddings", None)
        context = short_context(config) or longest or trained.max_total_tokens
        # A batch lasts as long as its longest reply, so one that never ends must be cut early.
        limits = ReplyLimits(context, trained.max_reply_tokens)
        with self._apis(card.prompt, policy.chat_tokenizer, local_sampler(policy), limits, None):
            yield

    @contextmanager
    def _apis(
        self,
        prompt: PromptSettings,
        chat_tokenizer: ChatTokenizer,
        sampler: Sampler,
        limits: ReplyLimits,
        vllm: Relay | None,
    ) -> Iterator[None]:
        """Answers the three APIs with a sampler."""
        widest = RolloutSettings(max_prompt_tokens=limits.context, max_reply_tokens=limits.context)
        actor = ModelActor(chat_tokenizer, sampler, widest, self.temperature)
        model = ChatModel(Batcher(actor, ThreadPoolExecutor(1)), prompt, limits.context - 1)
        forward = relays_by_model(self.forward, self.endpoints)
        session = DeployedSession(model, self.name, forward, vllm, limits, self.log)
        required_key = os.environ.get(KEY_VARIABLE, "").encode()

        def find_session(key: str) -> Session:
            if required_key and not secrets.compare_digest(key.encode(), required_key):
                raise ApiError("The API key is wrong.", "invalid_api_key", 401)
            return session

        with closing(ApiServer(find_session, self.host, self.port)):
            yield

    @contextmanager
    def _vllm(
        self,
        settings: SamplerSettings,
        folder: Path,
        chat_tokenizer: ChatTokenizer,
        host: str,
        port: int,
    ) -> Iterator[ManagedProcess]:
        with TemporaryDirectory() as scratch:
            command = [
                *server_command(settings),
                str(folder),
                *(f"--served-model-name={self.name}", f"--host={host}", f"--port={port}"),
                "--generation-config=vllm",
                *_prompt_flags(chat_tokenizer, self._card(folder).prompt, Path(scratch)),
                *_rope_flags(folder),
                # Only Trimtab's own front end uses the routes that these flags add.
                *(IMAGE_FLAGS if chat_tokenizer.image_processor and port != self.port else ()),
                *self.flags,
            ]
            with closing(ManagedProcess(command, server_environment())) as server:
                health = f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}/health"
                if not server.wait_until_healthy(health, settings.timeout):
                    raise TrimtabError("vLLM did not come up. Its log is above.")
                yield server


def _rope_flags(folder: Path) -> list[str]:
    """Keeps a LongRoPE model on the factors that it was trained with."""
    try:
        short = short_context(AutoConfig.from_pretrained(folder))
    except (OSError, ValueError) as error:
        raise TrimtabError(f"Cannot read the configuration in {folder}: {error}") from error
    return [f"--max-model-len={short}"] if short else []


def _prompt_flags(
    chat_tokenizer: ChatTokenizer, prompt: PromptSettings, scratch: Path
) -> list[str]:
    """Gives vLLM's own chat route the prompts of training."""
    uses_tools, template = prompt.format == "tools", scratch / "chat_template.jinja"
    template.write_text(served_template(chat_tokenizer, uses_tools), encoding="utf-8")
    flags = [f"--chat-template={template}", "--chat-template-content-format=string"]
    if uses_tools:
        flags += ["--enable-auto-tool-choice", f"--tool-call-parser={tool_parser(chat_tokenizer)}"]
    return flags
