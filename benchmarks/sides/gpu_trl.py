"""TRL's GRPOTrainer on a GPU. It generates with transformers, and keeps no fp32 copy of its bf16 weights."""

import tempfile

import torch
from datasets import Dataset
from job import read_job, write_result
from trl import GRPOConfig, GRPOTrainer
from trl_grpo import Recorder, text_hash
from turns import Turn

_MICRO_BATCH = 32


def main() -> None:
    job, recorder = read_job(), Recorder()
    torch.backends.cuda.enable_cudnn_sdp(False)  # As in Treadle: it would build a plan for each new length.
    micro_batch, on_cpu = min(_MICRO_BATCH, job.episodes), job.device == "cpu"
    rows = Dataset.from_list([{"prompt": [{"role": "user", "content": prompt}]} for prompt in job.prompts])
    with Turn() as turn, tempfile.TemporaryDirectory() as output_dir:
        config = GRPOConfig(
            output_dir=output_dir,
            max_steps=job.steps,
            shuffle_dataset=False,
            model_init_kwargs={"dtype": "float32" if on_cpu else "bfloat16"},
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=job.episodes // micro_batch,
            num_generations=job.group,
            max_completion_length=job.new_tokens,
            temperature=1.0,
            top_k=0,
            top_p=1.0,
            beta=0.0,
            learning_rate=1e-6,
            # Speed: no recomputation, autocast, saving or reporting.
            use_cpu=on_cpu,
            bf16=False,
            gradient_checkpointing=False,
            generation_kwargs={"use_cache": True},
            optim="adamw_torch_fused",
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            logging_steps=1,
        )
        trainer = GRPOTrainer(job.model, text_hash, args=config, train_dataset=rows, callbacks=[recorder])
        turn.take()
        trainer.train()
    steps = zip(recorder.step_seconds, recorder.logs, strict=True)
    write_result(runs=[{"seconds": seconds, "row": log} for seconds, log in steps])


if __name__ == "__main__":
    main()
