"""A workload's saved result: one JSON file with every run, and the machine that they ran on."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import msgspec
import psutil
from workload import Run


class Result(msgspec.Struct, kw_only=True):
    format: Literal[1] = 1
    settings: dict[str, Any]
    machine: dict[str, str]
    matrix_rates: list[float] = []
    """Before the runs and after them."""
    runs: list[Run] = []
    complete: bool = False

    def save(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        staged = folder / f".{name}.json"
        staged.write_bytes(msgspec.json.encode(self) + b"\n")
        staged.replace(folder / f"{name}.json")


def load_results(folder: Path, names: Iterable[str]) -> dict[str, Result]:
    results = {}
    for name in names:
        if (path := folder / f"{name}.json").exists():
            try:
                results[name] = msgspec.json.decode(path.read_bytes(), type=Result)
            except msgspec.DecodeError as error:
                sys.exit(f"{path} is not a benchmark result: {error}")
    return results


def describe_machine() -> dict[str, str]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    hardware = [model[1] if model else platform.machine(), f"{cores} cores"]
    hardware.append(f"{psutil.virtual_memory().total / 1e9:.0f} GB of memory")
    if threads := os.environ.get("OMP_NUM_THREADS"):
        hardware.append(f"OMP_NUM_THREADS={threads}")
    packages = (f"{name} {version(name)}" for name in ("torch", "transformers"))
    software = [f"{platform.system()}, Python {platform.python_version()}", *packages]
    return {"hardware": ", ".join(hardware), "software": ", ".join(software), "commit": _commit()}


def _commit() -> str:
    command = ["git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return "unknown"
