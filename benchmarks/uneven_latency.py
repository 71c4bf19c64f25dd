"""W7: steps per second when one episode in twenty is slow, asynchronous against strictly on-policy.

python benchmarks/uneven_latency.py [--steps 40]
"""

import argparse
import tempfile
from pathlib import Path

import torch
from harness import BENCHMARKS
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import treadle as td


def save_tiny_model(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def measure(model: Path, steps: int, max_off_policy_steps: int, output: Path) -> float:
    source = {"name": "waits", "env": {"taskset": {"id": f"{BENCHMARKS / 'workloads.py'}:UnevenWaits"}}}
    orchestrator = {
        "batch_size": 32,
        "max_off_policy_steps": max_off_policy_steps,
        "train": {"sampling": {"max_tokens": 8}, "source": [source]},
    }
    run = td.train({"max_steps": steps, "model": {"name": str(model)}, "orchestrator": orchestrator}, output_dir=output)
    rate, ledger = steps / run.summary["train_seconds"], run.summary["ledger"]
    stale = ledger["stale"] / (ledger["dispatched"] - ledger["in_flight"])
    print(f"max_off_policy_steps {max_off_policy_steps}: {rate:.2f} steps/s, {stale:.1%} of episodes stale")
    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as scratch:
        save_tiny_model(model := Path(scratch, "model"))
        on_policy, asynchronous = (measure(model, steps, lag, Path(scratch, f"lag-{lag}")) for lag in (0, 8))
    print(f"{asynchronous / on_policy:.1f} times as fast")


if __name__ == "__main__":
    main()
