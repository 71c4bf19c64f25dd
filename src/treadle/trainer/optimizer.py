"""AdamW, clipping and the learning-rate schedule.

When a batch has few distinct tokens, passes over all parameters are much of a step. There are two here: the
gradient's norm, and one fused update that also clips.
"""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from treadle.trainer.config import OptimizerConfig, TrainerConfig


def learning_rate(config: TrainerConfig, step: int, max_steps: int) -> float:
    """Steps count from 1. Warm-up starts above 0 and decay ends above `min_lr`, so that no step is wasted."""
    peak, schedule = config.optim.lr, config.scheduler
    if step <= schedule.warmup_steps:
        return peak * step / schedule.warmup_steps
    if schedule.type == "constant":
        return peak
    progress = (step - 1 - schedule.warmup_steps) / (max_steps - schedule.warmup_steps)
    left = 1 - progress if schedule.type == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return schedule.min_lr + (peak - schedule.min_lr) * left


class Optimizer:
    def __init__(self, module: nn.Module, config: OptimizerConfig) -> None:
        self._parameters = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}
        self._max_norm = config.max_norm or math.inf
        self._adamw: Any = torch.optim.AdamW(
            self._parameters.values(),
            betas=(config.beta1, config.beta2),
            eps=config.eps,
            weight_decay=config.weight_decay,
            fused=True,
        )

    def grad_norm(self) -> Tensor:
        # A dot product is several times faster than torch's norm on a CPU.
        grads = [weight.grad.reshape(-1) for weight in self._parameters.values() if weight.grad is not None]
        return torch.stack([grad @ grad for grad in grads]).sum().sqrt()

    def update(self, lr: float, grad_norm: Tensor) -> None:
        self._adamw.param_groups[0]["lr"] = lr
        # A fused optimizer divides gradients by `grad_scale` as it reads them; torch.amp unscales the same way.
        self._adamw.grad_scale = grad_norm / self._max_norm if grad_norm > self._max_norm else None
        self._adamw.step()

    def drop_gradients(self) -> None:
        self._adamw.zero_grad(set_to_none=True)

    def save(self, file: Path) -> None:
        """Only the moments and counts. Settings always come from the config."""
        states = {name: self._adamw.state.get(weight, {}) for name, weight in self._parameters.items()}
        save_file({f"{name}/{key}": value for name, state in states.items() for key, value in state.items()}, file)

    def load(self, file: Path) -> None:
        for stored_name, value in load_file(file).items():
            name, _, key = stored_name.rpartition("/")
            weight = self._parameters[name]
            # A copy, because the loaded tensor maps a file that pruning old checkpoints will remove.
            self._adamw.state[weight][key] = value.to(weight.device, copy=True)
