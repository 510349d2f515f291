"""An OpenAI-compatible endpoint. Each key leads to one episode's policy, or to the judge, while that lives."""

import asyncio
import contextlib
import json
import secrets
import socket
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from aiohttp import web
from aiohttp.typedefs import Handler

from suite.common.errors import ConfigError
from suite.environments.chat_api import ApiError, ChatRequest, Reply, read_request, usage

_LARGEST_REQUEST = 64 << 20  # bytes


class Respondent(Protocol):
    model: str

    def reply(self, request: ChatRequest, choice: int) -> AsyncGenerator[Reply, None]:
        """Ever longer replies, of which the last is whole."""


@dataclass
class _Grant:
    respondent: Respondent
    calls: set[asyncio.Task[Any]] = field(default_factory=set)


class Endpoint:
    """All of it runs on one event loop."""

    def __init__(self, host: str) -> None:
        try:
            self._socket = socket.create_server((host, 0), backlog=4096)
        except OSError as error:
            problem = f"cannot listen on `endpoint_host: {host}` ({error.strerror})"
            raise ConfigError(f"{problem}. Give an address of the controller's node, or leave it out.") from None
        address, port = self._socket.getsockname()
        self._base_url = f"http://{socket.getfqdn() if address == '0.0.0.0' else address}:{port}/v1"
        self._grants: dict[str, _Grant] = {}

    async def start(self) -> None:
        app = web.Application(client_max_size=_LARGEST_REQUEST, middlewares=[_errors_as_openai_writes_them])
        app.add_routes([web.post("/v1/chat/completions", self._complete), web.get("/v1/models", self._list_models)])
        self._runner = web.AppRunner(app, access_log=None, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=4096).start()

    async def stop(self) -> None:
        await self._runner.cleanup()

    @contextlib.contextmanager
    def granted(self, respondent: Respondent) -> Iterator[dict[str, str]]:
        """Give `base_url`, `api_key` and `model`. After the block the key is void, and its calls are cut off."""
        key = f"sk-{secrets.token_hex(24)}"
        self._grants[key] = _Grant(respondent)
        try:
            yield {"base_url": self._base_url, "api_key": key, "model": respondent.model}
        finally:
            for call in list(self._grants.pop(key).calls):
                call.get_loop().call_soon_threadsafe(call.cancel)

    def _grant_of(self, request: web.Request) -> _Grant:
        key = request.headers.get("Authorization", "").removeprefix("Bearer ").strip()
        if key not in self._grants:
            problem = "Incorrect API key provided. Use the `api_key` that the episode was given, while it lasts."
            raise ApiError(problem, "invalid_api_key", status=401)
        return self._grants[key]

    async def _list_models(self, request: web.Request) -> web.Response:
        model = {
            "id": self._grant_of(request).respondent.model,
            "object": "model",
            "created": 0,
            "owned_by": "hetsuite",
        }
        return web.json_response({"object": "list", "data": [model]})

    async def _complete(self, request: web.Request) -> web.StreamResponse:
        self._grant_of(request)  # before a stranger's body is read
        chat = read_request(await request.read())
        grant, task = self._grant_of(request), asyncio.current_task()
        assert task
        head = {"id": f"chatcmpl-{secrets.token_hex(12)}", "created": int(time.time()), "model": grant.respondent.model}
        grant.calls.add(task)
        try:
            if chat.stream:
                return await _stream(request, chat, grant.respondent, head | {"object": "chat.completion.chunk"})
            return web.json_response(head | {"object": "chat.completion"} | await _whole(chat, grant.respondent))
        finally:
            grant.calls.remove(task)


async def _whole(chat: ChatRequest, respondent: Respondent) -> dict[str, Any]:
    async def last(choice: int) -> Reply:
        return [reply async for reply in respondent.reply(chat, choice)][-1]

    replies = await asyncio.gather(*map(last, range(chat.choices)))
    choices = [
        {"index": index, "message": reply.as_sent(), "logprobs": None, "finish_reason": reply.finish_reason}
        for index, reply in enumerate(replies)
    ]
    return {"choices": choices, "usage": usage(replies)}


async def _stream(
    request: web.Request, chat: ChatRequest, respondent: Respondent, head: dict[str, Any]
) -> web.StreamResponse:
    """It begins with the first reply, so that a request that is refused gets its status."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def send(fields: dict[str, Any]) -> None:
        await response.prepare(request)
        await response.write(f"data: {json.dumps(fields)}\n\n".encode())

    replies = []
    try:
        for index in range(chat.choices):
            sent, opening = Reply(""), {"role": "assistant", "content": ""}
            async with contextlib.aclosing(respondent.reply(chat, index)) as growing:
                async for reply in growing:
                    if (delta := opening | reply.since(sent)) or reply.finish_reason:
                        choice = {"index": index, "delta": delta, "finish_reason": reply.finish_reason}
                        await send(head | {"choices": [choice]})
                    sent, opening = reply, {}
            replies.append(sent)
    except ApiError as error:
        if not response.prepared:
            raise
        await send(error.body)
    else:
        if chat.streams_usage:
            await send(head | {"choices": [], "usage": usage(replies)})
    await response.write(b"data: [DONE]\n\n")
    return response


@web.middleware
async def _errors_as_openai_writes_them(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as refusal:
        error = refusal
    except ConnectionResetError:  # the agent has left, so nobody reads this
        error = ApiError("The connection was closed.", "connection_closed")
    except web.HTTPRequestEntityTooLarge:
        error = ApiError(f"The request is larger than {_LARGEST_REQUEST >> 20} MiB.", "request_too_large", status=413)
    except web.HTTPException as unknown:
        problem = f"There is no {request.method} {request.path[:200]}. Use POST /v1/chat/completions."
        error = ApiError(problem, "unknown_url", status=unknown.status)
    return web.json_response(error.body, status=error.status)
