"""One agent run's HTTP endpoint, on a Unix socket and with a key that are both its own."""

import asyncio
import secrets
import tempfile
import weakref
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from treadle.clients.openai_api import Json, model_list, openai_error
from treadle.envs.conversation import Conversation
from treadle.envs.gateway.adapter import ApiAdapter, EventStream, GatewayAnswer, answer, count_tokens
from treadle.envs.gateway.anthropic_messages import AnthropicMessages, anthropic_error
from treadle.envs.gateway.bodies import BodyDecoder
from treadle.envs.gateway.chat_completions import ChatCompletions
from treadle.envs.gateway.responses import Responses
from treadle.envs.gateway.tool_server import answer_rpc, rpc_error
from treadle.rendering.history import ProgramHistory
from treadle.system.access import is_token
from treadle.system.errors import RunError
from treadle.system.http_server import BadRequest, serve_http
from treadle.system.secrets import redact_json

KEEP_ALIVE_SECONDS = 10.0
"""The longest that a stream stays silent while its reply is sampled."""
_FAILED = "this episode has failed"  # The cause goes on the trace, and not to the program: it may quote the endpoint.

T = TypeVar("T")


class Gateway:
    """Serves a conversation's model in OpenAI's and Anthropic's APIs, and its tools over MCP."""

    def __init__(self, conversation: Conversation) -> None:
        self.key = f"treadle-{secrets.token_hex(24)}"
        self.over = asyncio.Event()
        """Set once the program should be stopped: it has asked for more than the run allows, or `failure` is set."""
        self.failure: Exception | None = None
        """What went wrong on this side, such as an endpoint that is down. The program cannot make up for it."""
        self._conversation = conversation
        self._history = ProgramHistory(conversation.trace)
        self._decoder = BodyDecoder()

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[Path]:
        """Serves on a Unix socket and yields its path. Leaving ends the requests in flight, and the key with them.

        A request whose client has gone is cancelled, so that a reply that nobody read is not trained on.
        """
        chat, responses, messages = ChatCompletions(), Responses(), AnthropicMessages()
        routes = [
            web.post("/v1/chat/completions", _weakly(Gateway._complete, self, chat)),
            web.post("/v1/responses", _weakly(Gateway._complete, self, responses)),
            web.post("/v1/responses/input_tokens", _weakly(Gateway._count_input, self, responses)),
            web.post("/v1/messages", _weakly(Gateway._complete, self, messages)),
            web.post("/v1/messages/count_tokens", _weakly(Gateway._count_messages, self, messages)),
            web.get("/v1/models", _weakly(Gateway._list_models, self)),
            web.route("*", "/mcp/{key}", _weakly(Gateway._serve_tools, self)),
            web.route("*", "/v1/messages{rest:.*}", _no_such_route),
            web.route("*", "/{rest:.*}", _no_such_route),
        ]
        with tempfile.TemporaryDirectory(prefix="treadle-gateway-") as folder:
            socket_path = Path(folder) / "socket"
            async with serve_http(
                "gateway",
                routes,
                socket_path,
                token=self.key,
                also_admits=_weakly(Gateway._has_key_elsewhere, self),
                unauthorized="that is not this episode's key, which is in OPENAI_API_KEY",
                write_error=_write_error,
                middlewares=[web.middleware(_weakly(Gateway._record_failure, self))],
            ):
                yield socket_path

    def variables(self, base_url: str) -> dict[str, str]:
        """Returns the environment variables by which a program finds the gateway, if `base_url` leads to its socket."""
        return {
            "OPENAI_BASE_URL": f"{base_url}/v1",
            "OPENAI_API_KEY": self.key,
            "ANTHROPIC_BASE_URL": base_url,
            "ANTHROPIC_API_KEY": self.key,
            "TREADLE_MODEL": self._conversation.model,
            "TREADLE_MCP_URL": f"{base_url}/mcp/{self.key}",  # Many programs take a server's URL and no header.
        }

    def _has_key_elsewhere(self, request: web.Request) -> bool:
        """Returns True if the key is in Anthropic's header or in the MCP URL."""
        given = (request.headers.get("x-api-key", ""), request.match_info.get("key", ""))
        return any(is_token(key, self.key) for key in given)

    async def _record_failure(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except (BadRequest, web.HTTPException):
            raise
        except Exception as error:
            self._fail(error)
            raise RunError(_FAILED) from None

    def _fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        self.over.set()

    async def _read_body(self, request: web.Request, decoder: BodyDecoder | None = None) -> Json:
        """Decodes a body without its null parameters. Keys are redacted, since a program may quote its environment."""
        try:
            data = redact_json(await request.read()).replace(self.key.encode(), b"[key]")
            body = (decoder or self._decoder).decode(data)
        except (ValueError, ConnectionError, web.RequestPayloadError) as error:
            raise BadRequest(f"the request's body is not a JSON object: {error}") from None
        return {name: value for name, value in body.items() if value is not None}

    async def _complete(self, adapter: ApiAdapter, request: web.Request) -> web.StreamResponse:
        body, pending = await self._read_body(request), GatewayAnswer(model=self._conversation.model)
        if not body.get("stream"):
            return _json(adapter.write(body, await self._answer(adapter, body, pending)))
        sampling = asyncio.create_task(self._answer(adapter, body, pending))
        try:
            # Until the stream begins, an error can still have its own status.
            if not await _is_done_soon(sampling):
                return await self._stream_slowly(request, adapter.stream(body), pending, sampling)
            stream, answered = adapter.stream(body), sampling.result()
            events = b"".join([*stream.begin(answered), *stream.finish(answered)])
            return web.Response(body=events, content_type="text/event-stream")
        finally:
            sampling.cancel()
            await asyncio.gather(sampling, return_exceptions=True)

    async def _answer(self, adapter: ApiAdapter, body: Json, pending: GatewayAnswer) -> GatewayAnswer:
        answered = await answer(self._conversation, self._history, adapter, body, pending)
        if answered is None:
            self.over.set()
            raise BadRequest(f"this episode has ended: {self._conversation.trace.stop_reason}", code="episode_ended")
        return answered

    async def _stream_slowly(
        self, request: web.Request, stream: EventStream, pending: GatewayAnswer, sampling: asyncio.Task[GatewayAnswer]
    ) -> web.StreamResponse:
        """Begins the stream before its reply exists, since programs hang up on silence and ask again."""
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        with suppress(ConnectionError):  # The program has gone, which is no failure of the gateway's.
            await response.prepare(request)
            await response.write(b"".join(stream.begin(pending)))
            while not await _is_done_soon(sampling):
                await response.write(stream.keep_alive(pending))
            try:
                ending = b"".join(stream.finish(sampling.result()))
            except BadRequest as error:
                ending = stream.fail(pending, error.status, str(error), error.code)
            except Exception as error:
                self._fail(error)
                ending = stream.fail(pending, 500, _FAILED, None)
            await response.write_eof(ending)
        return response

    async def _count_input(self, adapter: Responses, request: web.Request) -> web.Response:
        count = count_tokens(self._conversation, self._history, adapter.read(await self._read_body(request)))
        return _json({"object": "response.input_tokens", "input_tokens": count})

    async def _count_messages(self, adapter: AnthropicMessages, request: web.Request) -> web.Response:
        asked = adapter.read_prompt(await self._read_body(request))
        return _json({"input_tokens": count_tokens(self._conversation, self._history, asked)})

    async def _list_models(self, _: web.Request) -> web.Response:
        return _json(model_list(self._conversation.model))

    async def _serve_tools(self, request: web.Request) -> web.Response:
        if request.method != "POST":
            raise BadRequest("this MCP server takes only POST", status=405)
        body = await self._read_body(request, BodyDecoder())  # Nothing is reused, as a tool may change its arguments.
        response = await answer_rpc(self._conversation, body)
        return web.Response(status=202) if response is None else _json(response)


def _weakly(method: Callable[..., T], *arguments: object) -> Callable[..., T]:
    """Binds arguments without keeping them alive. aiohttp caches the last 1,024 handlers, long after their episodes."""
    return partial(method, *map(weakref.proxy, arguments))


async def _is_done_soon(sampling: asyncio.Task[GatewayAnswer]) -> bool:
    await asyncio.wait([sampling], timeout=KEEP_ALIVE_SECONDS)
    return sampling.done()


def _write_error(request: web.Request, status: int, message: str, code: str | None) -> web.Response:
    """Writes an error in the shape of the API that was called."""
    if "key" in request.match_info:
        return _json(rpc_error(message), status)
    is_anthropic = request.path.startswith("/v1/messages")
    return _json(anthropic_error(status, message) if is_anthropic else openai_error(status, message, code), status)


async def _no_such_route(request: web.Request) -> web.Response:
    routes = "POST /v1/chat/completions, /v1/responses and /v1/messages"
    raise BadRequest(f"there is no {request.method} {request.path!r} here, only {routes}", status=404)


def _json(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, content_type="application/json")
