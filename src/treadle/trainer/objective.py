"""The sum of the three losses, `rl`, `ce` and `ref_kl`, each over its own token count in the whole batch."""

from collections import defaultdict
from dataclasses import dataclass, fields
from typing import Self

import torch
from torch import Tensor

from treadle.core.errors import RunError
from treadle.core.samples import TokenCounts
from treadle.orchestrator.trainer_api import Targets
from treadle.trainer.config import LOSSES, TrainerConfig
from treadle.trainer.head import HeadChunk
from treadle.trainer.rl_losses import RLLoss, ratio_loss

_LOSS_NAMES = TokenCounts.__struct_fields__


@dataclass(frozen=True)
class TargetTensors:
    """`Targets` on the model's device."""

    positions: Tensor
    token_ids: Tensor
    logprobs: Tensor
    temperatures: Tensor
    advantages: Tensor
    rl_weights: Tensor
    ce_weights: Tensor
    ref_kl_weights: Tensor
    ref_logprobs: Tensor

    @classmethod
    def of(cls, targets: Targets, device: torch.device) -> Self:
        return cls(*(torch.as_tensor(getattr(targets, field.name), device=device) for field in fields(cls)))

    def __getitem__(self, part: slice | Tensor) -> Self:
        return type(self)(*(getattr(self, field.name)[part] for field in fields(self)))


class Objective:
    """One step's loss. It is a sum over tokens, so any division into chunks gives the same gradient."""

    def __init__(self, config: TrainerConfig, counts: TokenCounts) -> None:
        self._rl_loss: RLLoss = LOSSES.load(config.loss.type)(config.loss)
        self._ref_kl = config.ref_kl
        self._counts = counts
        self._losses: defaultdict[str, float] = defaultdict(float)
        self._logprobs: list[Tensor] = []
        self._entropy: list[Tensor] = []
        self._log_ratios: list[Tensor] = []

    def add(self, chunk: HeadChunk, targets: TargetTensors) -> Tensor:
        """These targets' share of the loss."""
        logprobs, entropy = chunk.score(targets.token_ids, targets.temperatures)
        in_rl, in_ce, in_ref_kl = targets.rl_weights != 0, targets.ce_weights != 0, targets.ref_kl_weights != 0
        sums = {}
        if in_rl.any():
            sums["rl"] = self._rl_sum(logprobs[in_rl], targets[in_rl])
        if in_ce.any():
            untempered = logprobs
            if (targets.temperatures[in_ce] != 1).any():
                untempered, _ = chunk.score(targets.token_ids, torch.ones_like(targets.temperatures))
            sums["ce"] = -(targets.ce_weights * untempered)[in_ce].sum()
        if in_ref_kl.any():
            sums["ref_kl"] = self._ref_kl_sum(logprobs[in_ref_kl], targets[in_ref_kl])

        shares = {name: total / getattr(self._counts, name) for name, total in sums.items()}
        for name, share in shares.items():
            self._losses[name] += share.item()
        self._logprobs.append(logprobs.detach())
        self._entropy.append(entropy)
        self._log_ratios.append((logprobs.detach() - targets.logprobs)[in_rl | in_ref_kl])
        return torch.stack(list(shares.values())).sum()

    def _rl_sum(self, logprobs: Tensor, targets: TargetTensors) -> Tensor:
        losses = self._rl_loss(logprobs, targets.logprobs, targets.advantages)
        if not (isinstance(losses, Tensor) and losses.shape == logprobs.shape and losses.requires_grad):
            raise RunError(
                f"the loss {self._rl_loss.config.type} must return a tensor with one loss for each token, computed "
                "from logprobs. The trainer weights and averages them over the whole batch"
            )
        return (targets.rl_weights * losses).sum()

    def _ref_kl_sum(self, logprobs: Tensor, targets: TargetTensors) -> Tensor:
        advantages = targets.ref_logprobs - logprobs.detach()
        keep = targets.logprobs.exp() - logprobs.exp() <= self._ref_kl.max_fall
        losses = ratio_loss(logprobs - targets.logprobs, advantages, keep, self._ref_kl.kl_tau)
        return (targets.ref_kl_weights * losses).sum()

    @property
    def logprobs(self) -> Tensor:
        return _joined(self._logprobs)

    @property
    def entropy(self) -> Tensor:
        return _joined(self._entropy)

    def metrics(self) -> dict[str, float]:
        """A mean over no tokens is reported as 0."""
        log_ratios = _joined(self._log_ratios)
        return {
            "trainer/loss": float(sum(self._losses.values())),
            **{f"trainer/loss/{name}": self._losses[name] for name in _LOSS_NAMES if getattr(self._counts, name)},
            "trainer/entropy": _mean(self.entropy),
            # r - 1 - log r estimates KL(sampler || trainer), and unlike -log r is never negative.
            "trainer/mismatch_kl": _mean(log_ratios.expm1() - log_ratios),
            "tokens/loss": len(self.logprobs),
        }


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts).cpu() if parts else torch.zeros(0)


def _mean(values: Tensor) -> float:
    return values.mean().item() if len(values) else 0.0
