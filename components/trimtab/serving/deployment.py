"""The session of `trimtab serve`, in which a request may choose how it is sampled."""

import asyncio
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from trimtab.errors import TrimtabError
from trimtab.serving.app import Session
from trimtab.serving.chat_model import ChatModel, Sample, to_completion
from trimtab.serving.protocol import ApiError, ChatRequest, Completion, Json
from trimtab.serving.relay import Relay
from trimtab.utils.hashing import derive_seed

_MIN_TEMPERATURE = 1e-3  # Below it the logits could overflow, so sampling is greedy.
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class _Sampling(BaseModel):
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    seed: int | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None


@dataclass(frozen=True)
class ReplyLimits:
    context: int
    """The most tokens that a prompt and its reply may have together."""
    default: int
    """The limit on a reply whose request sets none."""


class DeployedSession(Session):
    """Answers every client of one served model.

    Args:
        model: Answers the requests.
        name: The name that `/v1/models` lists.
        forward: The servers for other models, by the model's name.
        vllm: The vLLM server behind the model, if there is one.
        limits: How long a reply may be.
        log: Gets messages for the user.
    """

    def __init__(
        self,
        model: ChatModel,
        name: str,
        forward: Mapping[str, Relay],
        vllm: Relay | None,
        limits: ReplyLimits,
        log: Callable[[str], object],
    ) -> None:
        super().__init__(model, name, forward, vllm)
        self._limits, self._log, self._reported = limits, log, set[str]()

    async def start(self, request: ChatRequest, is_retry: bool) -> asyncio.Task[Completion]:
        sampling = self._read_sampling(request.sampling)
        room = self._limits.context - (await self.model.check(request) or 0)
        max_tokens = min(request.max_tokens or self._limits.default, room)
        request = request.model_copy(update={"max_tokens": max_tokens})
        # Ids of calls and responses follow from the seed, so it must differ between conversations.
        seed = derive_seed(sampling.pop("seed", secrets.randbits(63)), request.messages)
        return asyncio.create_task(self._answer(request, seed, sampling))

    def _read_sampling(self, given: Json) -> Json:
        try:
            sampling = _Sampling(**given).model_dump(exclude_none=True)
        except ValidationError as error:
            problem = error.errors()[0]
            raise ApiError(f"Invalid '{problem['loc'][0]}': {problem['msg']}.") from error
        if sampling.get("temperature", 1) < _MIN_TEMPERATURE:
            sampling["temperature"] = 0.0
        applied = sampling.keys() & (sampling if self.fallback else {"temperature", "seed"})
        for name in sorted(given.keys() - applied - self._reported):
            self._reported.add(name)
            self._log(f"A request sets {name}, which has no effect here, as in training.")
        return {name: sampling[name] for name in applied}

    async def _answer(self, request: ChatRequest, seed: int, sampling: Json) -> Completion:
        try:
            results = await self.model.sample(request, seed, sampling=sampling)
        except TrimtabError as error:
            self._log(f"A request failed. {error}")
            raise ApiError(f"The model gave no reply: {error}", "model_error", 500) from error
        for result in results:
            if not isinstance(result, Sample):
                raise ApiError(f"The model gave no reply: {result}.")
        return to_completion([result for result in results if isinstance(result, Sample)])
