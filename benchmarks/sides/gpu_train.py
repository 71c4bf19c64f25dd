"""Trainer steps on a GPU, on each batch in each packing. A step's time includes the packing and the optimizer."""

import time

import torch
from job import read_job, write_result
from treadle_train import _sample, as_flat, as_trees
from turns import Turn

from treadle.core.config import validate
from treadle.core.samples import Sample, TokenCounts
from treadle.models.config import ModelConfig
from treadle.models.flex import FlexTreeAttention
from treadle.models.loading import read_model
from treadle.orchestrator.trainer_api import StepRequest
from treadle.trainer.config import TrainerConfig
from treadle.trainer.throughput import matrix_rate
from treadle.trainer.trainer import Trainer

_WARM_UP_SHARES = (32, 3)
"""A pass's tokens are divided by these. The second length compiles for any, and both leave memory for other sides."""


def step(trainer: Trainer, samples: list[Sample], packing: str) -> dict[str, float]:
    began = time.perf_counter()
    passes = {"trees": as_trees, "flat": as_flat}[packing](samples, trainer.info())
    request = StepRequest(step=trainer.last_step + 1, micro_batches=passes, counts=TokenCounts.of(samples))
    metrics = trainer.step(request).metrics
    return {
        "seconds": time.perf_counter() - began,
        "computed_tokens": sum(len(each.token_ids) for each in passes),
        "grad_norm": metrics["trainer/grad_norm"],
        "held_gib": torch.cuda.memory_allocated() / 2**30,
        "peak_gib": metrics["trainer/peak_memory_gib"],
    }


def main() -> None:
    job = read_job()
    with Turn() as turn:
        model, config = read_model(ModelConfig(name=job.model, device=job.device)), validate(TrainerConfig, job.trainer)
        config.optim.lr = 0  # AdamW does all its work but moves nothing, so all gradients can be compared.
        trainer = Trainer(model, config, max_steps=10_000, seq_len=512)
        if job.device == "cuda" and trainer._attention is not FlexTreeAttention:
            raise SystemExit("flex attention failed the start-up check")
        batches = {
            name: [_sample(*branch, (-1) ** index, model.vocab_size) for index, branch in enumerate(branches)]
            for name, branches in job.batches.items()
        }
        for length in (2 + config.micro_batch_tokens // share for share in _WARM_UP_SHARES):
            samples = [_sample([10] * length, [False] + [True] * (length - 1), 1, model.vocab_size)]
            trainer.backward(as_trees(samples, trainer.info()), TokenCounts.of(samples))
        trainer.optimizer.drop_gradients()
        torch.cuda.empty_cache()

        turn.take()
        rate = matrix_rate.__wrapped__(model.device, model.dtype)  # The trainer timed it while others were at work.
        step(trainer, next(iter(batches.values())), "trees")  # It allocates the memory.
        runs = [
            {"case": name, "packing": packing, "matrix_rate": rate, **step(trainer, samples, packing)}
            for _ in range(job.repeats)
            for name, samples in batches.items()
            for packing in job.packings
        ]
        torch.cuda.empty_cache()
    write_result(runs=runs)


if __name__ == "__main__":
    main()
