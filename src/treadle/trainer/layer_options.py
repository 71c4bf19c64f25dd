"""Activation checkpointing and compilation of decoder layers.

They apply only to passes that record gradients, so an engine on the same modules runs them as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from treadle.models.layers import decoder_layers
from treadle.trainer.config import TrainerModelConfig


def apply_layer_options(module: Any, config: TrainerModelConfig) -> None:
    if not (config.compile or config.activation_checkpointing):
        return
    for layer in decoder_layers(module):
        training: Callable[..., Any] = torch.compile(layer.forward) if config.compile else layer.forward
        if config.activation_checkpointing:
            # transformers' own switch needs train mode, which would turn dropout on.
            training = partial(checkpoint, training, use_reentrant=False, preserve_rng_state=False)
        layer.forward = partial(_forward, layer.forward, training)


def _forward(plain: Callable[..., Any], training: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return (training if torch.is_grad_enabled() else plain)(*args, **kwargs)
