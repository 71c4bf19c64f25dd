"""How CPU time and memory grow when one dimension of the work grows tenfold. It needs Linux.

    python -m benchmarks.growth [WORD ...]    # from the repository's root; words pick rows by their labels

Each row runs in a process of its own: a warm-up, the usual size for at least a second, and then ten times that size.
Time is CPU time and memory is the rise of the peak since the warm-up, both summed over the row's processes.
"""

import argparse
import asyncio
import gc
import re
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

import psutil
import torch
from transformers.utils.logging import disable_progress_bar

from benchmarks.growth_cases import CASES, Case, Run

_LEAST_SECONDS = 1.0
_DEADLINE = 600


def cpu_seconds() -> float:
    return time.process_time() + sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def peak_megabytes() -> float:
    statuses = (Path(f"/proc/{each.pid}/status") for each in [psutil.Process(), *psutil.Process().children(True)])
    return sum(int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) for status in statuses) / 1024


async def seconds_per_run(run: Run, size: int) -> float:
    began, runs = cpu_seconds(), 0
    while not runs or cpu_seconds() - began < _LEAST_SECONDS:
        await run(size)
        runs += 1
    return (cpu_seconds() - began) / runs


async def measure(case: Case) -> str:
    with tempfile.TemporaryDirectory() as folder:
        async with asyncio.timeout(_DEADLINE), case.prepare(Path(folder)) as run:
            await run(case.size // 8)
            floor, seconds, memory = peak_megabytes(), [], []
            for size in (case.size, 10 * case.size):
                seconds.append(await seconds_per_run(run, size))
                memory.append(peak_megabytes() - floor)
    cells = (
        case.label,
        f"{case.size:,} → {10 * case.size:,}",
        f"{seconds[0]:.3g} → {seconds[1]:.3g}",
        f"{seconds[1] / seconds[0]:.1f}",
        f"{memory[0]:.0f} → {memory[1]:.0f}",
    )
    return f"| {' | '.join(cells)} |"


def print_row(case: Case) -> bool:
    process = get_context("fork").Process(target=lambda: print(asyncio.run(measure(case)), flush=True))
    process.start()
    process.join()  # `measure` has the deadline.
    return process.exitcode == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="WORD")
    words = parser.parse_args().words
    chosen = [case for case in CASES if all(word.lower() in case.label.lower() for word in words)]
    if not chosen:
        sys.exit(f"no row's label has {' and '.join(words)}")
    torch.set_num_threads(1)  # Threads that spin while they wait would count as work.
    disable_progress_bar()
    gc.freeze()  # Most of the roles that are measured never import torch, and would not collect among its objects.
    print("| What grows | Size | CPU seconds | Ratio | Memory, MB |\n|---|---|---|---|---|", flush=True)
    if failed := [case.label for case in chosen if not print_row(case)]:
        sys.exit(f"failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
