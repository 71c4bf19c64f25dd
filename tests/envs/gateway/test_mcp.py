"""The gateway's MCP server, as the official client sees it."""

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND

import treadle as td
from tests.support.envs import Echo


class Counting(Echo):
    @td.tool
    def bump(self, by: int, state) -> int:
        """Adds to the count."""
        state["count"] = state.get("count", 0) + by
        return state["count"]

    @td.tool
    def look(self):
        return ["Here:", {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]


async def test_the_official_client_lists_and_calls_the_tasksets_tools(roll_out_program):
    async def program(client):
        url = client.gateway.variables("http://localhost")["TREADLE_MCP_URL"]
        async with (
            httpx2.AsyncClient(transport=httpx2.AsyncHTTPTransport(uds=str(client.path)), timeout=60) as http,
            Client(streamable_http_client(url, http_client=http)) as mcp,
        ):
            bump, _ = (await mcp.list_tools()).tools
            assert (bump.description, list(bump.input_schema["properties"])) == ("Adds to the count.", ["by"])
            results = [await mcp.call_tool("bump", {"by": by}) for by in (2, 3, "x")]
            assert [result.is_error for result in results] == [False, False, True]
            assert [part.text for part in results[1].content] == ["5"]
            text, image = (await mcp.call_tool("look")).content
            assert (text.text, image.mime_type, image.data) == ("Here:", "image/png", "AAAA")
            with pytest.raises(MCPError) as refused:
                await mcp.list_prompts()
            assert refused.value.code == METHOD_NOT_FOUND

    [episode] = await roll_out_program(program, taskset=Counting)
    assert episode.traces[0].metrics == {"tool_calls": 4, "tool_errors": 1}


async def test_a_malformed_call_or_a_wrong_key_is_refused(roll_out_program):
    async def program(client):
        call = {"jsonrpc": "2.0", "id": 0, "method": "tools/call"}
        _, answer = await client.send(f"/mcp/{client.gateway.key}", call, headers={})
        assert answer["error"]["code"] == INVALID_PARAMS
        assert (await client.send("/mcp/wrong", call, headers={}))[0] == 401

    await roll_out_program(program, taskset=Counting)


async def test_a_tool_that_changes_its_argument_gets_a_fresh_one_from_an_equal_call(roll_out_program):
    class Board(Echo):
        @td.tool
        def play(self, board: list) -> int:
            board[0][0] += 1
            return board[0][0]

    async def program(client):
        call = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "play", "arguments": {"board": [[0]]}}}
        for number in range(2):
            answer = await client.post(f"/mcp/{client.gateway.key}", id=number, **call)
            assert answer["result"]["content"][0]["text"] == "1"

    await roll_out_program(program, taskset=Board)
