"""The tools of an outside MCP server, over one connection for each worker."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, TextIO

import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import INVALID_PARAMS, ImageContent, TextContent

from treadle.core.errors import UsageError
from treadle.core.secrets import learn_secrets, redact
from treadle.envs.config import McpServerConfig, TimeoutConfig
from treadle.envs.deadlines import Deadlines
from treadle.envs.tool_content import Content, as_content
from treadle.envs.tools import Tool, ToolError, tool_schema


@asynccontextmanager
async def mcp_tools(
    name: str, config: McpServerConfig, timeout: TimeoutConfig, deadlines: Deadlines
) -> AsyncIterator[list[Tool]]:
    ready: asyncio.Future[list[Tool]] = asyncio.get_running_loop().create_future()
    closing = asyncio.Event()

    async def hold_connection() -> None:
        async with AsyncExitStack() as stack:
            client = await stack.enter_async_context(Client(await _transport(config, stack)))
            ready.set_result(await _list_tools(name, client, deadlines))
            await closing.wait()

    # In a task of its own, because the SDK cancels the task that opened a connection when that connection breaks.
    holder = asyncio.create_task(hold_connection())
    try:
        outcomes: list[asyncio.Future[Any]] = [ready, holder]
        await asyncio.wait(outcomes, timeout=timeout.startup, return_when=asyncio.FIRST_COMPLETED)
        if not ready.done():
            silence = f"no answer in {timeout.startup:g} s (--env.timeout.startup)"
            reason = _describe(holder.exception()) if holder.done() else silence
            raise UsageError(f"cannot use the MCP server {name!r} (--env.taskset.mcp-servers): {reason}")
        yield ready.result()
    finally:
        closing.set()
        if not ready.done():
            holder.cancel()
        await asyncio.wait_for(asyncio.gather(holder, return_exceptions=True), timeout.startup)


async def _transport(config: McpServerConfig, stack: AsyncExitStack) -> Any:
    if config.command:
        variables = {variable: _read_variable(variable) for variable in config.env_vars}
        program = StdioServerParameters(command=config.command[0], args=config.command[1:], env=variables)
        return stdio_client(program, errlog=stack.enter_context(_redacted_stderr()))
    learn_secrets(config.api_key_var or "")
    headers = {"Authorization": f"Bearer {_read_variable(config.api_key_var).strip()}"} if config.api_key_var else {}
    # Each call is under the hook deadline, so the HTTP client needs none of its own.
    http = await stack.enter_async_context(httpx2.AsyncClient(headers=headers, timeout=None))
    return streamable_http_client(str(config.url), http_client=http, keep_open_on_network_error=True)


def _redacted_stderr() -> TextIO:
    """A pipe to this process's stderr, which is a log. It is copied until its last writer has gone."""
    reading, writing = os.pipe()

    def copy() -> None:
        with os.fdopen(reading, errors="backslashreplace") as lines:
            for line in lines:
                print(redact(line), end="", file=sys.stderr, flush=True)

    threading.Thread(target=copy, name="mcp-stderr", daemon=True).start()
    return os.fdopen(writing, "w")


async def _list_tools(server: str, client: Client, deadlines: Deadlines) -> list[Tool]:
    tools, cursor = [], None
    while True:
        page = await client.list_tools(cursor=cursor)
        for listed in page.tools:
            schema = tool_schema(listed.name, listed.description or "", listed.input_schema)
            tools.append(Tool(listed.name, schema, partial(_call, server, client, deadlines, listed.name)))
        if not (cursor := page.next_cursor):
            return tools


async def _call(
    server: str, client: Client, deadlines: Deadlines, name: str, arguments: dict[str, Any], _: Mapping[str, Any]
) -> Content:
    try:
        result = await deadlines.call(name, client.call_tool, name=name, arguments=arguments)
    except MCPError as error:
        if error.code == INVALID_PARAMS:
            raise ToolError(str(error)) from None
        # A broken server is not the model's doing, so the episode fails instead of being scored.
        raise ConnectionError(f"the MCP server {server!r} failed on a call of {name}: {error}") from None
    if result.is_error:
        raise ToolError("\n".join(map(_text, result.content)))
    if not any(isinstance(part, ImageContent) for part in result.content):
        return "\n".join(map(_text, result.content))
    return as_content([_image(part) if isinstance(part, ImageContent) else _text(part) for part in result.content])


def _text(part: Any) -> str:
    return part.text if isinstance(part, TextContent) else str(part.model_dump_json())


def _image(part: ImageContent) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": f"data:{part.mime_type};base64,{part.data}"}}


def _read_variable(name: str) -> str:
    if name not in os.environ:
        raise UsageError(f"the environment variable {name} is not set")
    return os.environ[name]


def _describe(error: BaseException | None) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}"
