"""Serves a model through vLLM's OpenAI API, and restarts when its alias moves."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NoReturn

from transformers import AutoConfig, AutoTokenizer

from trimtab.chat.served_template import served_template, tool_parser
from trimtab.chat.tokenization import ChatTokenizer
from trimtab.errors import SettingsError, TrimtabError
from trimtab.inference.vllm.process import server_environment
from trimtab.models.card import ModelCard
from trimtab.models.rope import short_context
from trimtab.utils.processes import ManagedProcess

_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Service:
    """A vLLM server that follows a registry alias."""

    command: Sequence[str]
    flags: Sequence[str]
    """The user's flags for vLLM, which override Trimtab's."""
    name: str
    host: str
    port: int
    timeout: float
    log: Callable[[str], object]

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
        server: ManagedProcess,
        locate: Callable[[], Path],
        every: float | None,
        served: Path,
        broken: set[Path],
    ) -> Path:
        """Returns the next folder, which is downloaded while the server still answers."""
        last_check = time.monotonic()
        while server.exit_code is None:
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
    def _serving(self, folder: Path) -> Iterator[ManagedProcess]:
        try:
            socket.create_server((self.host, self.port)).close()
        except (OSError, OverflowError) as error:
            raise SettingsError(f"Cannot listen on {self.host}:{self.port}: {error}.") from error
        with TemporaryDirectory() as scratch:
            flags = [
                f"--served-model-name={self.name}",
                f"--host={self.host}",
                f"--port={self.port}",
            ]
            flags += ["--generation-config=vllm", *_prompt_flags(folder, Path(scratch))]
            command = [*self.command, str(folder), *flags, *_rope_flags(folder), *self.flags]
            with closing(ManagedProcess(command, server_environment())) as server:
                host = "127.0.0.1" if self.host == "0.0.0.0" else self.host
                if not server.wait_until_healthy(f"http://{host}:{self.port}/health", self.timeout):
                    raise TrimtabError("vLLM did not come up. Its log is above.")
                yield server


def _rope_flags(folder: Path) -> list[str]:
    """Keeps a LongRoPE model on the factors that it was trained with."""
    try:
        short = short_context(AutoConfig.from_pretrained(folder))
    except (OSError, ValueError) as error:
        raise TrimtabError(f"Cannot read the configuration in {folder}: {error}") from error
    return [f"--max-model-len={short}"] if short else []


def _prompt_flags(folder: Path, scratch: Path) -> list[str]:
    prompt = ModelCard.read(folder).prompt
    try:
        chat_tokenizer = ChatTokenizer(AutoTokenizer.from_pretrained(folder), prompt)
    except (OSError, ValueError) as error:
        raise TrimtabError(f"Cannot load the tokenizer in {folder}: {error}") from error
    uses_tools, template = prompt.format == "tools", scratch / "chat_template.jinja"
    template.write_text(served_template(chat_tokenizer, uses_tools), encoding="utf-8")
    flags = [f"--chat-template={template}", "--chat-template-content-format=string"]
    if uses_tools:
        flags += ["--enable-auto-tool-choice", f"--tool-call-parser={tool_parser(chat_tokenizer)}"]
    return flags
