"""The HTTP client for one vLLM server."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import httpx

from trimtab.episodes import Ids, ImageToken, has_images, vocabulary_ids
from trimtab.errors import SettingsError, TransientError

if TYPE_CHECKING:
    from trimtab.chat.image_processor import ImageProcessor

IMAGE_FLAGS = ("--enable-scale-out",)
"""The flags that a server needs to take token ids together with pictures."""
_IMAGE_ROUTE = "/inference/v1/generate"
_BANNING_BIAS = -100.0  # vLLM allows none lower.

# Every field that could change the distribution is set, so that no server default applies.
_SAMPLING_DEFAULTS = {
    "n": 1,
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_tokens": 0,
    "ignore_eos": True,  # `stop_token_ids` lists the stop tokens instead.
    "logprobs": 0,
}

# This is shorter than the server's, which could otherwise close a connection during a request.
_KEEP_ALIVE_SECONDS = 2


class VllmClient:
    """Calls one server. `hint` is appended to the messages of its errors."""

    def __init__(self, url: str, timeout: float, hint: str = "") -> None:
        self.url, self._hint = url, hint
        self._http = httpx.Client(
            base_url=url,
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            limits=httpx.Limits(keepalive_expiry=_KEEP_ALIVE_SECONDS),
            trust_env=False,
        )

    def is_up(self) -> bool:
        try:
            return self._http.get("/health", timeout=5).is_success
        except httpx.TransportError:
            return False

    @cached_property
    def model(self) -> dict[str, Any]:
        """The served model's description, with its `id` and `max_model_len`."""
        return dict(self.call("/v1/models", method="GET")["data"][0])

    def complete(
        self,
        prompt: Ids,
        seed: int,
        temperature: float,
        max_tokens: int,
        stop_ids: frozenset[int],
        stop_texts: Sequence[str] = (),
        options: Mapping[str, Any] | None = None,
        image_processor: "ImageProcessor | None" = None,
    ) -> tuple[list[int], list[float]]:
        """Samples one completion, and returns its token ids and their log-probabilities."""
        sampling = _SAMPLING_DEFAULTS | {
            **(options or {}),
            "seed": seed % 2**63,
            "temperature": temperature,
            "max_tokens": max_tokens,
            "stop_token_ids": sorted(stop_ids),
            "stop": stop_texts,
        }
        if image_processor:
            sampling["logit_bias"] = dict.fromkeys(image_processor.banned_ids, _BANNING_BIAS)
            if has_images(prompt):
                return self._complete_with_images(prompt, sampling, image_processor)
        request = {"model": self.model["id"], "prompt": prompt, "return_token_ids": True}
        (choice,) = self.call("/v1/completions", sampling | request)["choices"]
        ids, logprobs = choice.get("token_ids"), choice["logprobs"]["token_logprobs"]
        if not ids or len(ids) != len(logprobs):
            raise SettingsError(f"{self.url} gives no token ids with log-probs. Is it vLLM?")
        return ids, logprobs

    def _complete_with_images(
        self, prompt: Ids, sampling: Mapping[str, Any], image_processor: "ImageProcessor"
    ) -> tuple[list[int], list[float]]:
        images = [each.image for each in prompt if isinstance(each, ImageToken) and not each.slot]
        request = {
            "model": self.model["id"],
            # The server expands each placeholder itself, and would do so twice to our tokens.
            "token_ids": image_processor.collapse(prompt, images),
            "content_parts": [{"type": "image_url", "url": each.to_data_url()} for each in images],
            "sampling_params": sampling,
            "return_token_ids": True,
        }
        answer = self.call(_IMAGE_ROUTE, request)
        if (theirs := tuple(answer.get("prompt_token_ids") or ())) != vocabulary_ids(prompt):
            raise SettingsError(
                f"{self.url} expands the pictures of a prompt to other tokens than the trainer "
                f"does ({len(theirs)} and {len(prompt)} in all). Its image processor needs the "
                "trainer's settings, which every model that Trimtab exports has."
            )
        (choice,) = answer["choices"]
        return choice["token_ids"], [each["logprob"] for each in choice["logprobs"]["content"]]

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Pauses the server and clears its prefix cache, which new weights would leave stale."""
        self.call("/pause?mode=wait&clear_cache=true")
        yield
        self.call("/resume")

    def reload(self, folder: Path) -> None:
        """Makes the server load the weights in a folder."""
        with self.paused():
            body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            self.call("/collective_rpc", body)

    def sleep(self) -> None:
        self.call("/sleep?level=1")

    def wake(self) -> None:
        if self.call("/is_sleeping", method="GET")["is_sleeping"]:
            self.call("/wake_up")

    def call(self, path: str, body: object = None, method: str = "POST") -> Any:
        """Sends a request and returns its JSON. A failure worth retrying is a TransientError."""
        server = f"The vLLM server at {self.url}"
        try:
            response = self._http.request(method, path, json=body)
        except httpx.TimeoutException as error:
            problem = f"gave no answer within {self._http.timeout.read:g} s (sampler.timeout)"
            raise TransientError(f"{server} {problem}.{self._hint}") from error
        except httpx.TransportError as error:
            raise TransientError(f"{server} is down: {error}.{self._hint}") from error
        if response.status_code == httpx.codes.NOT_FOUND and not path.startswith("/v1"):
            remedy = " ".join(IMAGE_FLAGS) if path == _IMAGE_ROUTE else "VLLM_SERVER_DEV_MODE=1"
            raise SettingsError(f"{server} has no {path}. Start it with {remedy}.")
        if response.is_error:
            error_type = TransientError if response.is_server_error else SettingsError
            raise error_type(
                f"{server} answered {response.status_code}: {response.text[:300]}{self._hint}"
            )
        try:
            return response.json() if response.content else None
        except ValueError as error:
            raise SettingsError(f"{self.url} does not answer in JSON. Is it vLLM?") from error

    def close(self) -> None:
        self._http.close()
