"""Passes a request on to another server unchanged, and streams its answer back."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import httpx
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from trimtab.serving.protocol import ApiError
from trimtab.utils.http import Client
from trimtab.utils.settings import Endpoint, find_endpoint

RELAY_ERROR = "endpoint_error"
_REQUEST_HEADERS = ("accept", "content-type", "anthropic-version", "anthropic-beta")
_RESPONSE_HEADERS = ("content-type", "retry-after")


@dataclass
class Relay:
    """Another server. It gets its own key, and never the client's."""

    name: str
    url: str
    """The address that stands for `/v1`."""
    headers: Mapping[str, str] = field(default_factory=dict)
    timeout: float | None = None
    calls_left: float = float("inf")
    trust_env: bool = True
    """Whether to use the proxy that the environment names."""

    @classmethod
    def to_endpoint(cls, name: str, endpoint: Endpoint) -> Self:
        """Builds the relay to an entry of `endpoints`, with its key in both providers' headers."""
        headers = dict(Client(name, endpoint).headers)
        if headers:
            headers["x-api-key"] = headers["Authorization"].removeprefix("Bearer ")
        return cls(f"endpoints.{name}", endpoint.url, headers, endpoint.timeout, endpoint.max_calls)

    @cached_property
    def _http(self) -> httpx.AsyncClient:
        limits = httpx.Limits(max_connections=None, keepalive_expiry=2)
        return httpx.AsyncClient(timeout=self.timeout, limits=limits, trust_env=self.trust_env)

    async def send(self, request: Request, content: bytes) -> Response:
        if self.calls_left < 1:
            raise ApiError(f"All calls that {self.name}.max_calls allows are made.", RELAY_ERROR)
        self.calls_left -= 1
        path = request.url.path
        base = self.url if path.startswith("/v1/") else self.url.removesuffix("/v1")
        url = base + path.removeprefix("/v1")
        headers = {
            name: request.headers[name] for name in _REQUEST_HEADERS if name in request.headers
        }
        outgoing = self._http.build_request(
            request.method, url, params=request.url.query, content=content, headers=headers
        )
        outgoing.headers.update(self.headers)
        try:
            answer = await self._http.send(outgoing, stream=True)
        except httpx.HTTPError as error:
            cause = type(error).__name__
            raise ApiError(f"{self.name} did not answer: {cause}.", RELAY_ERROR, 502) from error
        headers = {
            name: answer.headers[name] for name in _RESPONSE_HEADERS if name in answer.headers
        }
        close = BackgroundTask(answer.aclose)
        return StreamingResponse(answer.aiter_bytes(), answer.status_code, headers, None, close)


def relays_by_model(
    forward: Mapping[str, str], endpoints: Mapping[str, Endpoint]
) -> dict[str, Relay]:
    """Builds the relays of `env.forward`. Models at one endpoint share its `max_calls`."""
    relays = {
        name: Relay.to_endpoint(name, find_endpoint(endpoints, name)) for name in forward.values()
    }
    return {model: relays[name] for model, name in forward.items()}
