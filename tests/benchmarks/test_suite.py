"""The benchmark suite's arithmetic and its report. No test times anything."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from benchmarks.limit import Work, distinct_work, forward_flops, training_flops

RUN = Path(__file__).parents[2] / "benchmarks" / "run.py"

RESULT = """{"settings": {"model": "m", "repeats": 2}, "complete": %s, "matrix_rates": [9e10, 1e11],
"machine": {"hardware": "a processor", "software": "a system", "commit": "abc"}, "runs": [%s]}"""
W1_RUN = '{"side": "%s", "seconds": %s, "flops": 1e11, "step_seconds": [1, 1], "rewards": [0, %s], "peak_gb": %s}'


def test_a_shared_prefix_counts_once_and_a_last_token_not_at_all():
    sampled = [False, False, True, True]
    branches = [([1, 2, 3, 4], sampled), ([1, 2, 3, 5], sampled), ([1, 2, 6, 4], sampled), ([7, 2], [False, False])]
    assert distinct_work(branches) == Work(tokens=4, head_rows=3, pairs=1 + 2 + 3 + 3)


def test_the_formula_agrees_with_what_torch_counts(tiny_llama):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, attn_implementation="eager")
    work = Work(tokens=10, head_rows=3, pairs=10 * 10)  # Eager attention computes the masked pairs too.
    with FlopCounterMode(display=False) as counter:
        logits = model(torch.arange(10)[None], logits_to_keep=3).logits
        forward = counter.get_total_flops()
        logits.sum().backward()
    assert forward_flops(str(tiny_llama), work) == pytest.approx(forward, rel=1e-3)
    assert training_flops(str(tiny_llama), work) == pytest.approx(counter.get_total_flops(), rel=1e-3)


def test_saved_results_are_reported_with_their_verdicts_even_when_cut(tmp_path):
    runs = [("Treadle", 1, 0.8, 3), ("TRL", 20, 0.6, 4), ("Treadle", 3, 0.8, 3), ("TRL", 20, 0.6, 4)]
    (tmp_path / "w1.json").write_text(RESULT % ("true", ",".join(W1_RUN % run for run in runs)))
    (tmp_path / "w3.json").write_text(RESULT % ("false", W1_RUN % runs[0]))
    done = subprocess.run([sys.executable, RUN, "--report", tmp_path], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    text = done.stdout.replace("\N{MULTIPLICATION SIGN}", "x")
    assert "| 2 s (1 to 3) | TRL: 20 s | 10.00x | 8x | met | 50% |" in text
    assert "| 0.4 | TRL: 0.3 | 1.33x | 1x | met |" in text
    assert "| 3 GB | TRL: 4 GB | 1.33x | 1.67x | **missed** |" in text
    assert "| 2x | not measured |" in text
    assert "Cut short (W3)." in text
    assert "TRL" in (tmp_path / "reward-against-time.svg").read_text()
