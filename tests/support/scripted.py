"""An OpenAI-compatible chat server on a free loopback port, whose replies come from a script.

A script takes the request's body and returns text, a message or an aiohttp response. It may be async.
A message may carry a `finish_reason`.
"""

import asyncio
import inspect
import json
import threading
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field

from aiohttp import web


@dataclass
class ScriptedServer:
    base_url: str = ""
    requests: list = field(default_factory=list)
    """Each request's body, in order of arrival."""
    headers: list = field(default_factory=list)


def tool_call(name, arguments, call_id="call_0"):
    """An assistant message that calls one tool. Text arguments are sent as they are."""
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


def error_response(status, message, headers=None):
    return web.json_response({"error": {"message": message}}, status=status, headers=headers)


def _completion(body, reply):
    message = {"role": "assistant", **({"content": reply} if isinstance(reply, str) else reply)}
    finish_reason = message.pop("finish_reason", "tool_calls" if message.get("tool_calls") else "stop")
    prompt = sum(len(str(sent.get("content") or "").split()) for sent in body["messages"])
    written = len(str(message.get("content") or "").split())
    return {
        "id": "scripted",
        "object": "chat.completion",
        "created": 0,
        "model": body["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": finish_reason}],
        "usage": {"prompt_tokens": prompt, "completion_tokens": written, "total_tokens": prompt + written},
    }


@asynccontextmanager
async def scripted_server(script):
    server = ScriptedServer()

    async def complete(request):
        body = await request.json()
        server.requests.append(body)
        server.headers.append(request.headers)
        reply = script(body)
        if inspect.isawaitable(reply):
            reply = await reply
        return reply if isinstance(reply, web.StreamResponse) else web.json_response(_completion(body, reply))

    app = web.Application(client_max_size=2**28)
    app.router.add_post("/v1/chat/completions", complete)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        server.base_url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        yield server
    finally:
        await runner.cleanup()


@contextmanager
def scripted_server_thread(script):
    """The same server on a thread of its own, for tests that block."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    stack = AsyncExitStack()
    try:
        yield asyncio.run_coroutine_threadsafe(stack.enter_async_context(scripted_server(script)), loop).result(30)
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result(30)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
