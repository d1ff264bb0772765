"""The HTTP routes of the three APIs: keys, limits, errors and streaming."""

import asyncio
import json
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from pydantic import ValidationError
from pydantic_core import from_json
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from trimtab.chat.image_parts import image_urls
from trimtab.errors import ImageError
from trimtab.images import refuse_address
from trimtab.serving import anthropic_messages, chat_completions, responses
from trimtab.serving.chat_model import ChatModel
from trimtab.serving.protocol import (
    INVALID_IMAGE,
    UNSUPPORTED,
    Api,
    ApiError,
    ChatRequest,
    Completion,
    Json,
)
from trimtab.serving.relay import Relay

MAX_BODY_BYTES = 16 << 20
KEEP_ALIVE_SECONDS = 5.0

_IMAGE_TYPE = re.compile(rb'"(?:input_)?image(?:_url)?"')
_COUNT_ROUTES: dict[str, Api] = {
    "/v1/messages/count_tokens": anthropic_messages,
    "/v1/responses/input_tokens": responses,
}
_ROUTES: dict[str, Api] = _COUNT_ROUTES | {
    "/v1/chat/completions": chat_completions,
    "/v1/responses": responses,
    "/v1/messages": anthropic_messages,
}


class Session(ABC):
    """What a key gives access to: one episode in training, or the model of `trimtab serve`.

    Args:
        model: Answers the requests.
        name: The name that `/v1/models` lists. A request may give any name.
        forward: The servers that get the requests for other models, by the model's name.
        fallback: The server that gets the routes and chat requests that are not supported here.
    """

    def __init__(
        self,
        model: ChatModel,
        name: str,
        forward: Mapping[str, Relay],
        fallback: Relay | None = None,
    ) -> None:
        self.model, self.name, self.forward, self.fallback = model, name, forward, fallback
        self.responses = responses.ResponseStore()

    @abstractmethod
    async def start(self, request: ChatRequest, is_retry: bool) -> asyncio.Task[Completion]:
        """Starts to answer a request, or refuses it while an HTTP status can still say so."""

    def on_delivery(self, answer: asyncio.Task[Completion]) -> None:  # noqa: B027
        """Is called when a client is still connected as its answer becomes ready."""

    def on_refusal(self, error: ApiError) -> None:  # noqa: B027
        """Is called with every error that a client gets."""


def build_app(find_session: Callable[[str], Session]) -> Starlette:
    """Builds the server. `find_session` gets each request's key, and may raise an ApiError."""

    async def handle(request: Request) -> Response:
        api, session = _ROUTES.get(request.url.path, chat_completions), None
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        try:
            session = find_session(request.headers.get("x-api-key") or bearer)
            return await _route(request, session)
        except ApiError as error:
            if session:
                session.on_refusal(error)
            return JSONResponse(api.write_error(error), error.status)
        except ClientDisconnect:
            return Response(status_code=400)

    health = Route("/health", lambda _: Response())
    return Starlette(routes=[health, Route("/{path:path}", handle, methods=["GET", "POST"])])


async def _route(request: Request, session: Session) -> Response:
    path, content = request.url.path, await _read_content(request)
    api = _ROUTES.get(path) if request.method == "POST" else None
    if not api and session.fallback and not session.forward:
        return await _fall_back(session.fallback, request, content)
    body = _read_json(content) if request.method == "POST" else {}
    if relay := session.forward.get(str(body.get("model"))):
        return await relay.send(request, content)
    try:
        if api:
            may_have_images = bool(_IMAGE_TYPE.search(content) or body.get("previous_response_id"))
            return await _answer(
                request, session, api, {"model": session.name} | body, may_have_images
            )
        if path == "/v1/models" and not session.fallback:
            return JSONResponse(_list_models(session))
        raise ApiError(
            f"Trimtab does not support {request.method} {path}. The base URL ends in /v1 for "
            "OpenAI's clients, and not for Anthropic's. To send the calls for a model elsewhere, "
            "as for embeddings, name it in env.forward.",
            UNSUPPORTED,
            404,
        )
    except ApiError as error:
        if error.code == UNSUPPORTED and session.fallback and api in (None, chat_completions):
            return await _fall_back(session.fallback, request, content)
        raise


async def _fall_back(fallback: Relay, request: Request, content: bytes) -> Response:
    """Passes a request on to vLLM, which would fetch a picture that is given by its address."""
    with _reading_request(), suppress(ValueError):  # Some of its routes take other data than JSON.
        for url in image_urls(from_json(content)):
            refuse_address(url)
    return await fallback.send(request, content)


async def _read_content(request: Request) -> bytes:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            message = f"A request may have {MAX_BODY_BYTES >> 20} MB at most."
            code = INVALID_IMAGE if _IMAGE_TYPE.search(content) else "request_too_large"
            raise ApiError(message, code, 413)
    return bytes(content)


def _read_json(content: bytes) -> Json:
    try:
        body = from_json(content, allow_inf_nan=False)
    except ValueError as error:
        raise ApiError(f"The request is not JSON: {error}.") from error
    if not isinstance(body, dict):
        raise ApiError("The request should be a JSON object.")
    return body


@contextmanager
def _reading_request() -> Iterator[None]:
    """Blames the client for a field that is missing or has the wrong type."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        raise ApiError(f"Invalid '{problem['loc'][0]}': {problem['msg']}.") from error
    except ImageError as error:
        raise ApiError(f"Invalid image: {error}.", INVALID_IMAGE) from error
    except KeyError as error:
        raise ApiError(f"The request lacks a field {error}.") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise ApiError(f"The request is malformed: {error}.") from error


def _list_models(session: Session) -> Json:
    """Lists the model with the fields of both providers."""
    name = session.name
    model = {"id": name, "object": "model", "created": 0, "owned_by": "trimtab"}
    model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return {"object": "list", "data": [model], "has_more": False, "first_id": name, "last_id": name}


async def _answer(
    request: Request, session: Session, api: Api, body: Json, may_have_images: bool
) -> Response:
    with _reading_request():
        body = session.responses.with_history(body) if api is responses else body
        if may_have_images:  # Decoding them would hold up the other clients.
            chat = await asyncio.to_thread(api.read_request, body)
        else:
            chat = api.read_request(body)
    if request.url.path in _COUNT_ROUTES:
        return JSONResponse({"input_tokens": await session.model.count_tokens(chat)})
    answer = await session.start(chat, request.headers.get("x-stainless-retry-count", "0") != "0")

    async def finish() -> Json:
        await asyncio.wait([answer])  # Unlike `await`, this never cancels what a retry may need.
        if not await request.is_disconnected():
            session.on_delivery(answer)
        response = api.write_response(body, answer.result())
        if api is responses:
            session.responses.save(body, response)
        return response

    async def stream(response: Json | None) -> AsyncIterator[str]:
        while not (await asyncio.wait([answer], timeout=KEEP_ALIVE_SECONDS))[0]:
            yield ": keep-alive\n\n"
        try:
            yield "".join(map(_format_event, api.write_events(body, response or await finish())))
        except ApiError as error:
            session.on_refusal(error)
            yield f"event: error\ndata: {json.dumps(api.write_error(error))}\n\n"

    if not body.get("stream"):
        return JSONResponse(await finish())
    await asyncio.wait([answer], timeout=KEEP_ALIVE_SECONDS)
    response = await finish() if answer.done() else None
    return StreamingResponse(stream(response), media_type="text/event-stream")


def _format_event(event: Json | str) -> str:
    if isinstance(event, str):
        return f"data: {event}\n\n"
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"
