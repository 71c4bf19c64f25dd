"""The peer side of training.py: TRL's GRPOTrainer on the CPU, in the environment that trl.txt pins.

The tasks file has one {"prompt": str, "answer": str} a line. The result holds each
step's seconds (generating, scoring and training) and its mean training reward.
"""

import argparse
import difflib
import json
import os
import tempfile
import time
import zlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

# The Hub client reads this when it is first imported.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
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


def text_hash(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [zlib.crc32(messages[-1]["content"].encode()) / 2**32 for messages in completions]


REWARDS = {"similarity": similarity, "text_hash": text_hash}


def load_tasks(path: Path) -> Dataset:
    """Read the tasks, making each prompt a single user message."""
    with path.open(encoding="utf-8") as lines:
        tasks = [json.loads(line) for line in lines if line.strip()]
    return Dataset.from_list(
        [{"prompt": [{"role": "user", "content": task["prompt"]}], "answer": task["answer"]} for task in tasks]
    )


def make_config(args: argparse.Namespace, output_dir: str) -> GRPOConfig:
    return GRPOConfig(
        output_dir=output_dir,
        max_steps=args.steps,
        seed=args.seed,
        shuffle_dataset=False,
        # The workload: one batch of episodes, generated together, per optimizer step.
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=args.micro_batch,
        gradient_accumulation_steps=args.episodes // args.micro_batch,
        num_generations=8,
        num_iterations=1,
        max_completion_length=args.new_tokens,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        beta=0.0,
        learning_rate=args.lr,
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
    parser = argparse.ArgumentParser(description="Time TRL's GRPOTrainer.")
    parser.add_argument("--tasks", type=Path, required=True, help="JSONL of prompts and answers")
    parser.add_argument("--out", type=Path, required=True, help="where to write the JSON result")
    parser.add_argument("--reward", choices=REWARDS, required=True)
    parser.add_argument("--lr", type=float, required=True)
    for count in ("--steps", "--seed", "--episodes", "--new-tokens", "--micro-batch"):
        parser.add_argument(count, type=int, required=True)
    args = parser.parse_args()

    recorder = Recorder()
    with tempfile.TemporaryDirectory() as output_dir:
        GRPOTrainer(
            model=MODEL,
            reward_funcs=REWARDS[args.reward],
            args=make_config(args, output_dir),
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
