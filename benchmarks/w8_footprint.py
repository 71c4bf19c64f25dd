"""W8: the size of a fresh base install, and how long its eval command takes to print its help."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from harness import BENCHMARKS, CHILD_ENV, SideFailed, install, installed, peer_python
from workload import Comparison, Run, Settings, Workload, figures

_HELP_TIMEOUT = 120


def measure(settings: Settings) -> Iterator[Run]:
    with tempfile.TemporaryDirectory() as scratch:
        ours, project = Path(scratch, "venv"), BENCHMARKS.parent
        install(ours, "--constraint", project / "constraints.txt", project)
        commands = {"Treadle": [ours / "bin" / "treadle", "eval", "--help"]}
        if settings.peers:
            commands["verifiers"] = [peer_python("verifiers-base").with_name("vf-eval"), "--help"]
        sizes = {side: _size(command[0].parents[1]) for side, command in commands.items()}
        for command in commands.values():
            _seconds(command)  # Brings its files into the system's cache.
        for _ in range(settings.repeats):
            for side, command in commands.items():
                yield {"side": side, "seconds": _seconds(command), **sizes[side]}


def _size(folder: Path) -> dict[str, float]:
    files = (path for path in (folder / "lib").rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {"packages": len(installed(folder)), "megabytes": sum(path.stat().st_size for path in files) / 1e6}


def _seconds(command: list) -> float:
    """`run_watched` polls too seldom to time a command this short."""
    env = {**os.environ, **CHILD_ENV, "PYTHONPATH": ""}
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, env=env, timeout=_HELP_TIMEOUT)
    seconds = time.perf_counter() - began
    if done.returncode or "usage" not in done.stdout.lower():
        raise SideFailed(f"{command[0]} printed no help:\n{done.stdout}{done.stderr}")
    return seconds


def compare(runs: list[Run]) -> list[Comparison]:
    def line(label: str, unit: str, key: str, target: float | None) -> Comparison:
        ours, theirs = figures(runs, "Treadle", key), figures(runs, "verifiers", key)
        return Comparison(label, unit, ours, "verifiers", theirs, target=target)

    return [
        line("Base install", "packages", "packages", 3),
        line("Base install on disk", "MB", "megabytes", None),
        line("`eval --help`", "s", "seconds", 10),
    ]


WORKLOAD = Workload(measure, compare, repeats=5)
