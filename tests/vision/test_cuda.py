"""Images on a GPU."""

import numpy as np
import pytest
import torch

from tests.support.gpu import needs_cuda
from tests.support.steps import take_step
from tests.support.vision import FAMILIES
from tests.vision.test_exactness import assert_engine_is_exact, samples_of
from treadle.models.config import ModelConfig
from treadle.models.loading import read_model
from treadle.trainer.config import TrainerConfig
from treadle.trainer.trainer import Trainer

pytestmark = needs_cuda


@pytest.mark.parametrize("family", FAMILIES)
async def test_engine_and_trainer_are_exact(
    start_engine, new_trainer, folder_of, renderer_of, reference_of, monkeypatch, family
):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # An image encoder starts with a convolution.
    model = read_model(ModelConfig(name=folder_of(family), device="cuda", dtype="float32"))
    gpu = Trainer(model, TrainerConfig(), max_steps=1, seq_len=512)
    engine = start_engine(model, cache_tokens=4096)
    await assert_engine_is_exact(engine, renderer_of(family), reference_of(family))
    actual, expected = (take_step(each, samples_of(renderer_of(family))) for each in (gpu, new_trainer(family)))
    np.testing.assert_allclose(actual.logprobs, expected.logprobs, atol=1e-4)
    assert actual.metrics["trainer/grad_norm"] == pytest.approx(expected.metrics["trainer/grad_norm"], rel=1e-3)
