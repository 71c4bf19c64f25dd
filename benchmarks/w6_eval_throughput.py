"""W6: episodes per second through an env server, Treadle against verifiers.

    python benchmarks/w6_eval_throughput.py [--tasks 5000] [--repeats 3] [--out result.json]

Both evaluate the same one-turn tasks on one instant local endpoint, 128 in flight, and write their traces.
They take turns, each with one worker and with two, and each side's better median is its figure.
The rate is taken at the endpoint, from the first request to the last, so it leaves out start-up on both sides.

The peer is installed in .venv-peers/verifiers from peers/verifiers.txt. It runs as `vf-eval`, the command that puts
a classic environment behind its env server. That command uploads nothing unless asked to.
"""

import argparse
import asyncio
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean, median

import msgspec
from aiohttp import web

from treadle.core.processes import Child, run_async, treadle_command

PEERS = Path(__file__).resolve().parent / "peers"
PEER_VENV = PEERS.parents[1] / ".venv-peers" / "verifiers"
IN_FLIGHT = 128
MODEL = "instant"
KEY_VAR = "W6_API_KEY"


@dataclass
class Endpoint:
    """Replies with the prompt's last word."""

    base_url: str = ""
    arrivals: list[float] = field(default_factory=list)

    async def handle(self, request: web.BaseRequest) -> web.Response:
        self.arrivals.append(time.perf_counter())
        prompt = msgspec.json.decode(await request.read())["messages"][-1]["content"]
        message = {"role": "assistant", "content": prompt.split()[-1]}
        completion = {
            "id": "instant",
            "object": "chat.completion",
            "created": 0,
            "model": MODEL,
            "choices": [{"index": 0, "message": message, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 8, "completion_tokens": 1, "total_tokens": 9},
        }
        return web.Response(body=msgspec.json.encode(completion), content_type="application/json")


@dataclass
class Measurement:
    side: str
    workers: int
    episodes_per_second: float
    seconds_with_start_up: float


@asynccontextmanager
async def instant_endpoint() -> AsyncIterator[Endpoint]:
    endpoint = Endpoint()
    runner = web.ServerRunner(web.Server(endpoint.handle, access_log=None))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=1024).start()
        endpoint.base_url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"
        yield endpoint
    finally:
        await runner.cleanup()


def install_peer() -> None:
    python, pins = PEER_VENV / "bin" / "python", PEERS / "verifiers.txt"
    uv = shutil.which("uv")
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", PEER_VENV], check=True)
    install = [uv, "pip", "install", "--python", python] if uv else [python, "-m", "pip", "install"]
    subprocess.run([*install, "--quiet", "-r", pins], check=True)


def write_tasks(path: Path, count: int) -> float:
    """The endpoint is right on every other task. Returns the mean reward that both sides must report."""
    rows = [{"prompt": f"Repeat the last word of this: word{i}", "answer": f"word{i + i % 2}"} for i in range(count)]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return fmean(i % 2 == 0 for i in range(count))


def treadle_run(tasks: Path, base_url: str, workers: int, output: Path) -> list[str]:
    return treadle_command(
        *("eval", "table", "--env.taskset.path", str(tasks), "-m", MODEL, "-c", str(IN_FLIGHT), "-o", str(output)),
        *("--client.base-url", base_url, "--client.api-key-var", KEY_VAR, "--no-rich"),
        *("--server", "--serve.pool.type", "static", "--serve.pool.num-workers", str(workers)),
    )


def verifiers_run(tasks: Path, base_url: str, workers: int, output: Path) -> list[str]:
    return [
        *(str(PEER_VENV / "bin" / "vf-eval"), "verifiers_w6", "--env-args", json.dumps({"path": str(tasks)})),
        *("--model", MODEL, "--api-base-url", base_url, "--api-key-var", KEY_VAR, "--output-dir", str(output)),
        *("--num-examples", "-1", "--rollouts-per-example", "1", "--max-concurrent", str(IN_FLIGHT)),
        *("--num-workers", str(workers), "--save-results", "--disable-tui", "--abbreviated-summary"),
        "--independent-scoring",
    ]


def stored_rewards(side: str, output: Path) -> list[float]:
    (path,) = output.rglob("traces.jsonl" if side == "treadle" else "results.jsonl")
    records = map(json.loads, path.read_text().splitlines())
    return [(record["traces"][0] if side == "treadle" else record)["reward"] for record in records]


async def execute(command: list[str], log: Path, timeout: float) -> None:
    env = {KEY_VAR: "unused", "PYTHONPATH": str(PEERS), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    env["PYTHONDONTWRITEBYTECODE"] = ""  # Otherwise start-up would include compiling every import, every time.
    with log.open("wb") as output:
        child = Child(command, output=output, env=env)
    deadline = time.monotonic() + timeout
    try:
        while (status := child.poll()) is None and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
    finally:
        child.stop()
    if status != 0:
        outcome = f"took over {timeout:g} s" if status is None else f"exited with {status}"
        sys.exit(f"{' '.join(command)} {outcome}:\n{log.read_text(errors='replace')[-3000:]}")


async def measure(side: str, workers: int, endpoint: Endpoint, options: argparse.Namespace) -> Measurement:
    with tempfile.TemporaryDirectory() as scratch:
        tasks, output = Path(scratch, "tasks.jsonl"), Path(scratch, "run")
        expected = write_tasks(tasks, options.tasks)
        command = {"treadle": treadle_run, "verifiers": verifiers_run}[side](tasks, endpoint.base_url, workers, output)
        endpoint.arrivals.clear()
        began = time.perf_counter()
        await execute(command, Path(scratch, "log"), options.timeout)
        seconds = time.perf_counter() - began
        rewards = stored_rewards(side, output)
    requests = len(endpoint.arrivals)
    if not len(rewards) == requests == options.tasks or fmean(rewards) != expected:
        sys.exit(f"{side} made {requests} requests and stored {len(rewards)} episodes of mean reward {fmean(rewards)}")
    return Measurement(side, workers, (requests - 1) / (endpoint.arrivals[-1] - endpoint.arrivals[0]), seconds)


async def compare(options: argparse.Namespace) -> list[Measurement]:
    runs = []
    async with instant_endpoint() as endpoint:
        for workers in options.workers * options.repeats:
            for side in ("treadle", "verifiers"):
                runs.append(run := await measure(side, workers, endpoint, options))
                rate, seconds = run.episodes_per_second, run.seconds_with_start_up
                print(f"{side:<10} workers {workers}  {rate:7.1f} episodes/s  {seconds:5.1f} s in all", flush=True)
    return runs


def best_rate(runs: list[Measurement], side: str) -> float:
    return max(
        median(run.episodes_per_second for run in runs if (run.side, run.workers) == (side, workers))
        for workers in {run.workers for run in runs}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2], help="the pool sizes to try on each side")
    parser.add_argument("--timeout", type=float, default=900, help="seconds for one run")
    parser.add_argument("--out", type=Path, help="a JSON file for every measurement")
    options = parser.parse_args()
    install_peer()
    runs = run_async(compare(options))
    ours, theirs = best_rate(runs, "treadle"), best_rate(runs, "verifiers")
    print(f"treadle {ours:.0f} episodes/s, verifiers {theirs:.0f} episodes/s: {ours / theirs:.1f} times as fast")
    if options.out:
        result = {"tasks": options.tasks, "cores": os.cpu_count(), "treadle": ours, "verifiers": theirs}
        options.out.write_text(json.dumps({**result, "runs": [asdict(run) for run in runs]}, indent=2) + "\n")


if __name__ == "__main__":
    main()
