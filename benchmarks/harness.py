"""What the benchmarks share: peers in their own environments, and commands run under watch."""

import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from treadle.core.processes import Child

BENCHMARKS = Path(__file__).resolve().parent
PEERS = BENCHMARKS / "peers"


def peer_python(name: str) -> Path:
    """The interpreter of an environment that has the pins in peers/<name>.txt."""
    folder, pins = BENCHMARKS.parent / ".venv-peers" / name, PEERS / f"{name}.txt"
    python = folder / "bin" / "python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "-r", pins], check=True)
    return python


def run_watched(command: list[str], log: Path, timeout: float = 7200) -> float:
    """Runs a command to its end. Returns its peak resident memory in GB, summed over its processes."""
    with log.open("wb") as output:
        child = Child(command, output=output)
    deadline, peak = time.monotonic() + timeout, 0
    try:
        while (status := child.poll()) is None and time.monotonic() < deadline:
            with suppress(psutil.Error):
                root = psutil.Process(child.pid)
                peak = max(peak, sum(each.memory_info().rss for each in [root, *root.children(recursive=True)]))
            time.sleep(0.5)
    finally:
        child.stop()
    if status != 0:
        outcome = f"took over {timeout:g} s" if status is None else f"exited with {status}"
        sys.exit(f"{' '.join(command)} {outcome}:\n{log.read_text(errors='replace')[-3000:]}")
    return peak / 1e9


def spread(values: list[float], unit: str) -> str:
    """The median, and the range if there are several."""
    ends = f" ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else ""
    return f"{median(values):.3g} {unit}{ends}"
