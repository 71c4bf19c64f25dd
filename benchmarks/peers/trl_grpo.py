"""The peer side of benchmark W1: TRL's GRPOTrainer on reverse-words, on the CPU.

Run it in an environment of its own, with the packages pinned in trl.txt:

    python trl_grpo.py --tasks tasks.jsonl --steps 40 --seed 0 --out result.json

The tasks file has one {"prompt": str, "answer": str} a line. The result holds each
step's seconds (generating, scoring and training) and its mean training reward.
"""

import argparse
import difflib
import json
import os
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

# The Hub client reads this when it is first imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EPISODES = 32
PACKAGES = ("torch", "trl", "transformers", "accelerate", "datasets")


class Recorder(TrainerCallback):
    """Records each step's time and mean reward. TRL generates within the step."""

    def __init__(self) -> None:
        self.step_seconds: list[float] = []
        self.rewards: list[float] = []
        self._began = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_seconds.append(time.perf_counter() - self._began)

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "reward" in logs:  # The closing summary has none.
            self.rewards.append(logs["reward"])


def similarity(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """Score each reply against its answer. TRL passes dataset columns by name."""
    return [
        difflib.SequenceMatcher(None, messages[-1]["content"].strip().lower(), expected).ratio()
        for messages, expected in zip(completions, answer, strict=True)
    ]


def load_tasks(path: Path) -> Dataset:
    """Read the tasks, making each prompt a single user message."""
    with path.open(encoding="utf-8") as lines:
        tasks = [json.loads(line) for line in lines if line.strip()]
    return Dataset.from_list(
        [
            {"prompt": [{"role": "user", "content": task["prompt"]}], "answer": task["answer"]}
            for task in tasks
        ]
    )


def make_config(steps: int, seed: int, micro_batch: int, output_dir: str) -> GRPOConfig:
    return GRPOConfig(
        output_dir=output_dir,
        max_steps=steps,
        seed=seed,
        # The workload: one batch of episodes, generated together, per optimizer step.
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=EPISODES // micro_batch,
        num_generations=8,
        num_iterations=1,
        max_completion_length=12,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        beta=0.0,
        learning_rate=2e-5,
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        # Speed: no recomputation, emulated bf16, extra padding, saving or reporting.
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        generation_kwargs={"use_cache": True},
        pad_to_multiple_of=None,
        optim="adamw_torch_fused",
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        logging_steps=1,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description="Time TRL's GRPOTrainer on benchmark W1.")
    parser.add_argument("--tasks", type=Path, required=True, help="JSONL of prompts and answers")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--micro-batch",
        type=int,
        choices=(4, 8, 16, 32),
        default=8,
        help="episodes per backward pass; the update is the same for each",
    )
    parser.add_argument("--out", type=Path, required=True, help="where to write the JSON result")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")

    recorder = Recorder()
    with tempfile.TemporaryDirectory() as output_dir:
        GRPOTrainer(
            model=MODEL,
            reward_funcs=similarity,
            args=make_config(args.steps, args.seed, args.micro_batch, output_dir),
            train_dataset=load_tasks(args.tasks),
            callbacks=[recorder],
        ).train()

    result = {
        "step_seconds": recorder.step_seconds,
        "rewards": recorder.rewards,
        "versions": {name: version(name) for name in PACKAGES},
    }
    args.out.write_text(json.dumps(result, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
