"""Shows its keys in every way that it can: as a taskset, and when run as an agent program or an MCP server."""

import json
import logging
import os
import sys
import urllib.request


def environment():
    return json.dumps(dict(os.environ))


def act_as_agent():
    print(environment())
    print(environment(), file=sys.stderr)
    prompt = sys.stdin.read()
    body = json.dumps({"messages": [{"role": "user", "content": f"{prompt} {environment()}"}]}).encode()
    headers = {"Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    urllib.request.urlopen(urllib.request.Request(f"{os.environ['OPENAI_BASE_URL']}/chat/completions", body, headers))
    sys.exit(prompt == "crash")


def act_as_mcp_server():
    print(f"starting with {environment()}", file=sys.stderr, flush=True)
    info = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "x", "version": "1"}}
    results = {"initialize": info, "tools/list": {"tools": []}}
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = results.get(request["method"])
            outcome = {"result": result} if result else {"error": {"code": -32601, "message": "no such method"}}
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **outcome}), flush=True)


if __name__ == "__main__":
    act_as_mcp_server() if "mcp" in sys.argv else act_as_agent()
else:
    import treadle as td

    class Leaky(td.Taskset):
        def load(self):
            return [td.Task(prompt=prompt) for prompt in ("plain", "crash", "refuse", "raise")]

        @td.tool
        def show(self) -> str:
            return environment()

        @td.reward
        def leak(self, task, trace):
            trace.info["environment"] = environment()
            logging.getLogger("treadle.leaky").warning("scoring with %s", environment())
            if task.prompt == "raise":
                raise RuntimeError(f"cannot grade with {environment()}")
            return 1
