"""How a side is called: `python SIDE.py JOB.json RESULT.json`. Peers import it, so it needs only Python."""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

Generate = Callable[[list[list[int]], int], list[list[int]]]
"""From prompts and a number of new tokens to the new tokens of each sample, prompt by prompt."""


def read_job() -> SimpleNamespace:
    return SimpleNamespace(**json.loads(Path(sys.argv[1]).read_text()))


def write_result(**result: Any) -> None:
    Path(sys.argv[2]).write_text(json.dumps(result))


def time_generation(job: SimpleNamespace, generate: Generate, empty_cache: Callable[[], object] = lambda: None) -> None:
    """Every side of W5 is timed here, in the same way. The first batch is a warm-up."""
    batches = []
    for prompts in job.batches:
        empty_cache()
        began = time.perf_counter()
        samples = generate(prompts, job.new_tokens)
        batches.append({"seconds": time.perf_counter() - began, "samples": samples})
    write_result(batches=batches[1:])
