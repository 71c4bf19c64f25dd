"""The training step, and the state that a checkpoint holds."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import msgspec
import numpy as np
import torch
from safetensors import SafetensorError
from torch import Tensor

from treadle.clients.token_api import Scores
from treadle.core.codec import Ints, from_json, to_json
from treadle.core.errors import RunError, UsageError
from treadle.core.samples import TokenCounts
from treadle.models.attention import TreeAttention
from treadle.models.loading import LoadedModel
from treadle.orchestrator.trainer_api import MicroBatch, StepReply, StepRequest, TrainerInfo
from treadle.trainer.config import TrainerConfig
from treadle.trainer.head import head_chunks
from treadle.trainer.objective import Objective, TargetTensors
from treadle.trainer.optimizer import Optimizer, learning_rate

CHECKPOINT_FORMAT = 1

Updating = Callable[[int], AbstractContextManager[object]]
"""Entered with the new version around each change of the weights. A shared engine pauses for it."""


class _CheckpointState(msgspec.Struct):
    format: int
    step: int


class Trainer:
    """Not thread-safe: one call at a time."""

    def __init__(self, model: LoadedModel, config: TrainerConfig, *, max_steps: int, seq_len: int) -> None:
        self.model = model
        self.last_step = 0
        self._config = config
        self._max_steps = max_steps
        self._seq_len = seq_len
        self._optimizer = Optimizer(model.module, config.optim)
        embedding = model.module.get_input_embeddings()
        # A tied head has already made the dense gradient, so the embedding need only add its few rows to it.
        embedding.sparse = (
            model.device.type == "cpu" and embedding.weight is model.module.get_output_embeddings().weight
        )

    def info(self) -> TrainerInfo:
        return TrainerInfo(
            step=self.last_step,
            world_size=1,
            micro_batch_tokens=self._config.tokens_per_pass(self._seq_len),
            shares_prefixes=self.model.shares_prefixes,
        )

    def step(self, request: StepRequest, updating: Updating = nullcontext) -> StepReply:
        """If it fails before the update, weights, optimizer and step count are as they were."""
        began = time.perf_counter()
        self._check(request)
        lr = learning_rate(self._config, request.step, self._max_steps)
        updated = bool(request.micro_batches)
        try:
            objective = self.backward(request.micro_batches, request.counts)
            grad_norm = self._optimizer.grad_norm() if updated else torch.zeros(())
            metrics = {**objective.metrics(), "trainer/grad_norm": grad_norm.item(), "trainer/lr": lr}
            if not grad_norm.isfinite():
                raise RunError(
                    f"the gradient of step {request.step} is not finite (norm {grad_norm.item()}, loss "
                    f"{metrics['trainer/loss']:g}), so no update was made. Check the advantages, the loss and the lr"
                )
            with updating(request.step):
                if updated:
                    self._optimizer.update(lr, grad_norm)
        finally:
            self._optimizer.drop_gradients()
        self.last_step = request.step
        metrics["time/trainer"] = time.perf_counter() - began
        logprobs, entropy = objective.logprobs.numpy(), objective.entropy.numpy()
        return StepReply(updated=updated, metrics=metrics, logprobs=logprobs, entropy=entropy)

    def backward(self, micro_batches: list[MicroBatch], counts: TokenCounts) -> Objective:
        """Adds the batch's gradient to the parameters' `grad`."""
        objective = Objective(self._config, counts)
        for batch in micro_batches:
            targets = TargetTensors.of(batch.targets, self.model.device)
            hidden = self._hidden_states(batch.token_ids, batch.depths, batch.subtree_end)
            # The graph is cut here, so that each chunk's logits are freed before the next chunk's are made.
            cut = hidden.detach().requires_grad_()
            for chunk in head_chunks(self.model, cut, targets.positions, self._config.model.head_chunk_logits):
                torch.autograd.backward(objective.add(chunk, targets[chunk.targets]))
                del chunk
            torch.autograd.backward(hidden, cut.grad)
        return objective

    @torch.no_grad()
    def score(self, token_ids: Ints, temperature: float) -> Scores:
        """By the same path as training, which is what makes comparing it with the engine's a check."""
        if len(token_ids) < 2 or temperature <= 0:
            raise UsageError("scoring needs at least two tokens and a temperature above 0")
        self._check_token_ids(token_ids)
        length = len(token_ids) - 1
        hidden = self._hidden_states(token_ids[:-1], np.arange(length), np.full(length, length))
        positions, targets = torch.arange(length, device=hidden.device), self._indices(token_ids[1:])
        temperatures = hidden.new_full((length,), temperature)
        logprobs = [hidden.new_zeros(1)]
        for chunk in head_chunks(self.model, hidden, positions, self._config.model.head_chunk_logits):
            logprobs.append(chunk.score(targets[chunk.targets], temperatures[chunk.targets])[0])
        return Scores(logprobs=torch.cat(logprobs).cpu().numpy(), version=self.last_step)

    def save_checkpoint(self, folder: Path) -> None:
        self.model.save(folder / "model", with_tokenizer=False)
        self._optimizer.save(folder / "optimizer.safetensors")
        (folder / "state.json").write_bytes(to_json(_CheckpointState(CHECKPOINT_FORMAT, self.last_step)))

    def load_checkpoint(self, folder: Path) -> None:
        try:
            state = from_json((folder / "state.json").read_bytes(), _CheckpointState)
            if state.format > CHECKPOINT_FORMAT:
                raise UsageError(f"the checkpoint {folder} has format {state.format}; it needs a newer Treadle")
            self.model.load_weights(folder / "model")
            self._optimizer.load(folder / "optimizer.safetensors")
        except (OSError, KeyError, SafetensorError, msgspec.DecodeError) as error:
            raise UsageError(f"cannot read the checkpoint {folder}: {error}") from error
        self.last_step = state.step

    def _hidden_states(self, token_ids: Ints, depths: np.ndarray, subtree_end: np.ndarray) -> Tensor:
        positions = self._indices(depths)
        attend = TreeAttention(positions, self._indices(subtree_end)) if self.model.shares_prefixes else None
        return self.model.hidden_states(self._indices(token_ids), positions, attend)

    def _indices(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.long, device=self.model.device)

    def _check(self, request: StepRequest) -> None:
        if request.step != self.last_step + 1 or request.step > self._max_steps:
            raise UsageError(f"asked for step {request.step} after step {self.last_step} of {self._max_steps}")
        for name, count in msgspec.structs.asdict(request.counts).items():
            present = sum(np.count_nonzero(getattr(b.targets, f"{name}_weights")) for b in request.micro_batches)
            if present > count:
                raise UsageError(f"{present} tokens carry the {name} loss, but the batch's count is only {count}")
        for batch in request.micro_batches:
            self._check_token_ids(batch.token_ids)
            self._check_token_ids(batch.targets.token_ids)
            if not (batch.targets.temperatures > 0).all():
                raise UsageError("tokens sampled at temperature 0 cannot be trained on")
            if not self.model.shares_prefixes and batch.depths[-1] != len(batch.depths) - 1:
                raise UsageError(f"{self.model.name} takes one branch in each micro-batch")

    def _check_token_ids(self, token_ids: Ints) -> None:
        unknown = token_ids[(token_ids < 0) | (token_ids >= self.model.vocab_size)]
        if len(unknown):
            raise UsageError(f"token id {unknown[0]} is not in the vocabulary of {self.model.name}")
