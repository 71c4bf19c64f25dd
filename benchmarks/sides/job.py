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


def time_generation(job: SimpleNamespace, generate: Generate) -> None:
    """Every side of W5 is warmed up and timed here, in the same way."""
    generate(job.warm_up_prompts, job.warm_up_tokens)
    began = time.perf_counter()
    samples = generate(job.prompts, job.new_tokens)
    write_result(seconds=time.perf_counter() - began, samples=samples)
