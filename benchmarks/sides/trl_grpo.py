"""W1 to W3: TRL's GRPOTrainer on the CPU."""

import difflib
import tempfile
import time
import zlib
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

from datasets import Dataset
from job import read_job, write_result
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer


class Recorder(TrainerCallback):
    """TRL generates and scores within a step."""

    def __init__(self) -> None:
        self.step_seconds: list[float] = []
        self.logs: list[dict[str, float]] = []
        self._began = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_seconds.append(time.perf_counter() - self._began)

    def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
        if "reward" in logs:  # The closing summary has none.
            self.logs.append(logs)


def similarity(completions: list[list[dict[str, str]]], answer: list[str], **_: Any) -> list[float]:
    """Score each reply against its answer. TRL passes dataset columns by name."""
    return [
        difflib.SequenceMatcher(None, messages[-1]["content"].strip().lower(), expected).ratio()
        for messages, expected in zip(completions, answer, strict=True)
    ]


def text_hash(completions: list[list[dict[str, str]]], **_: Any) -> list[float]:
    return [zlib.crc32(messages[-1]["content"].encode()) / 2**32 for messages in completions]


REWARDS = {"similarity": similarity, "text_hash": text_hash}


def make_config(job: SimpleNamespace, output_dir: str) -> GRPOConfig:
    return GRPOConfig(
        output_dir=output_dir,
        max_steps=job.steps,
        seed=job.seed,
        shuffle_dataset=False,
        # The workload: one batch of episodes, generated together, per optimizer step.
        model_init_kwargs={"dtype": "float32"},
        per_device_train_batch_size=job.trl_micro_batch,
        gradient_accumulation_steps=job.episodes // job.trl_micro_batch,
        num_generations=job.group_size,
        num_iterations=1,
        max_completion_length=job.new_tokens,
        temperature=1.0,
        top_k=0,
        top_p=1.0,
        beta=0.0,
        learning_rate=job.lr,
        lr_scheduler_type="constant",
        max_grad_norm=1.0,
        weight_decay=0.0,
        # Speed: no recomputation, emulated bf16, extra padding, saving or reporting.
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        generation_kwargs={"use_cache": True},
        use_transformers_continuous_batching=job.trl_shares_prompts,
        transformers_continuous_batching_config={"page_size": 16, "num_blocks": 512, "max_batch_tokens": 512},
        pad_to_multiple_of=None,
        optim="adamw_torch_fused",
        dataloader_pin_memory=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        logging_steps=1,
    )


def main() -> None:
    job, recorder = read_job(), Recorder()
    rows = [{"prompt": [{"role": "user", "content": task["prompt"]}], "answer": task["answer"]} for task in job.tasks]
    with tempfile.TemporaryDirectory() as output_dir:
        GRPOTrainer(
            model=job.model,
            reward_funcs=REWARDS[job.reward],
            args=make_config(job, output_dir),
            train_dataset=Dataset.from_list(rows),
            callbacks=[recorder],
        ).train()

    tokens = [after - before for before, after in pairwise([0, *(round(log["num_tokens"]) for log in recorder.logs)])]
    reply_tokens = [round(log["completions/mean_length"] * job.episodes) for log in recorder.logs]
    write_result(
        step_seconds=recorder.step_seconds,
        rewards=[log["reward"] for log in recorder.logs],
        prompt_tokens=[total - replies for total, replies in zip(tokens, reply_tokens, strict=True)],
        reply_tokens=reply_tokens,
    )


if __name__ == "__main__":
    main()
