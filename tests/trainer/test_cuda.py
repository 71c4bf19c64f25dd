"""The GPU path against the CPU's."""

import numpy as np
import pytest
import torch

from tests.support.models import tiny_model_folder
from tests.support.samples import random_forest, reply_sample
from tests.support.steps import take_step
from treadle.clients.token_api import GenerateRequest
from treadle.inference.config import InferenceConfig
from treadle.inference.engine import Engine
from treadle.models.flex import FlexTreeAttention
from treadle.models.startup_check import obstacle_in_kernel

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

OPTIM = {"lr": 1e-3, "beta1": 0}  # Adam's first moment is then the gradient.


@pytest.fixture(autouse=True)
def fresh_compiler():
    """One process compiles for one model, and these tests have many."""
    torch.compiler.reset()


def last_gradient(trainer):
    return torch.cat(
        [value.flatten().cpu() for name, value in trainer.optimizer.state().items() if name[-5:] == "/mean"]
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("bfloat16", 0.1)])
@pytest.mark.parametrize(
    ("family", "model", "offload"),
    [
        ("llama", {}, False),
        ("gemma", {"activation_checkpointing": True}, True),
        ("qwen3", {"compile": True, "activation_checkpointing": True}, False),
        ("llama", {"lora": {}}, False),
    ],
)
def test_gradients_are_those_of_the_cpu(new_trainer, tmp_path, family, model, offload, dtype, tolerance):
    folder = tiny_model_folder(tmp_path, family, head_dim=16)  # The least that flex attention takes.
    cpu = new_trainer(folder=folder, model={"lora": model.get("lora")}, optim=OPTIM)
    gpu = new_trainer(folder=folder, device="cuda", dtype=dtype, model=model, optim={**OPTIM, "offload": offload})
    assert obstacle_in_kernel(gpu.model, FlexTreeAttention) is None
    for seed, max_added in enumerate((250, 10, 100)):
        for trainer in (cpu, gpu):
            take_step(trainer, random_forest(np.random.default_rng(seed), 8, max_added, vocab=50))
        assert (last_gradient(gpu) - last_gradient(cpu)).norm() <= tolerance * last_gradient(cpu).norm()


async def test_the_engine_samples_what_the_trainer_scores_and_frees_its_cache(new_trainer, tmp_path):
    trainer, prompt = new_trainer(folder=tiny_model_folder(tmp_path, head_dim=16), device="cuda"), np.arange(20, 32)
    engine = Engine(trainer.model, InferenceConfig())
    try:
        reply = await engine.generate(GenerateRequest(model=trainer.model.name, prompt_ids=prompt, max_tokens=10))
        with_cache = torch.cuda.memory_allocated()
        with engine.updating(1, free_cache=True):
            assert torch.cuda.memory_allocated() < with_cache
            result = take_step(trainer, [reply_sample(prompt, reply.token_ids)])
    finally:
        engine.close()
    assert np.abs(result.logprobs - reply.logprobs).mean() < 0.05
