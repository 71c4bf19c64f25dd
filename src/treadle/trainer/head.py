"""From hidden states to the logprobs of targets, without ever holding a micro-batch's logits."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from treadle.models.loading import LoadedModel


@dataclass(frozen=True)
class HeadChunk:
    """The logits of some distinct positions, and the targets that are predicted from them."""

    logits: Tensor
    targets: slice
    rows: Tensor
    """For each of those targets, its row of `logits`."""

    def score(self, token_ids: Tensor, temperatures: Tensor) -> tuple[Tensor, Tensor]:
        """Each target's logprob at its own temperature, and the entropy there, which has no gradient."""
        logits, rows = self.logits, self.rows
        distinct, kinds = torch.unique(temperatures, return_inverse=True)
        if len(distinct) > 1:
            pairs, rows = torch.unique(rows * len(distinct) + kinds, return_inverse=True)
            logits = logits[pairs // len(distinct)] / distinct[pairs % len(distinct), None]
        elif distinct != 1:
            logits = logits / distinct
        distributions = logits.log_softmax(-1)
        with torch.no_grad():
            entropy = -distributions.exp().mul_(distributions).sum(-1)
        return distributions[rows, token_ids], entropy[rows]


def head_chunks(model: LoadedModel, hidden: Tensor, positions: Tensor, max_logits: int) -> Iterator[HeadChunk]:
    """`positions` are the targets' rows of `hidden`, in ascending order. The head runs once on each distinct one."""
    distinct, rows = torch.unique_consecutive(positions, return_inverse=True)
    size = max(1, max_logits // model.vocab_size)
    starts = torch.arange(0, len(distinct) + size, size, device=rows.device)
    for index, (start, end) in enumerate(pairwise(torch.searchsorted(rows, starts).tolist())):
        first = index * size
        logits = model.logits(hidden[distinct[first : first + size]])
        yield HeadChunk(logits, slice(start, end), rows[start:end] - first)
