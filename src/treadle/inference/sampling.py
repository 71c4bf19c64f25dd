"""From logits to tokens and their logprobs."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from treadle.core.codec import Floats
from treadle.core.errors import RunError
from treadle.models.native.block_sums import BLOCK, block_sums

_USUAL_NUCLEUS = 512
_SCORED_ROWS = 256
_LAST_BELOW_ONE = 1 - 2**-53


class Distribution(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float | None


def sample(
    logits: Tensor, distribution: Distribution, rows: Sequence[int], randoms: Sequence[np.random.Generator]
) -> list[tuple[int, float]]:
    """A token and its logprob for each pair of a row of `logits` and a generator. Rows may repeat.

    It draws a block of the vocabulary and then a token within it, each by the Gumbel-max trick. That takes a few
    hundred random numbers, not one for every token. And unlike a search of cumulative probabilities, it is almost
    never swayed by the rounding that differs from one batch to another, so a seed means the same in any batch.
    """
    if distribution.temperature == 0:
        peaks, best = logits.max(-1)
        _require_finite(peaks)
        return [(token, 0.0) for token in best[list(rows)].tolist()]

    logits = _truncate(_scale(logits, distribution.temperature), distribution)
    own_rows, vocabulary = torch.tensor(rows), logits.shape[1]
    peaks, log_masses = (each[own_rows] for each in block_sums(logits))
    log_totals = log_masses.logsumexp(-1)
    _require_finite(log_totals)
    noise = _gumbel(randoms, BLOCK + log_masses.shape[1])
    block = (log_masses + noise[:, BLOCK:]).argmax(-1)
    tokens = block[:, None] * BLOCK + torch.arange(BLOCK)
    within = logits[own_rows[:, None], tokens.clamp(max=vocabulary - 1)].cpu() - peaks
    offset = (within + noise[:, :BLOCK]).masked_fill_(tokens >= vocabulary, -torch.inf).argmax(-1, keepdim=True)
    logprobs = within.gather(1, offset)[:, 0] - log_totals
    return list(zip(tokens.gather(1, offset)[:, 0].tolist(), logprobs.tolist(), strict=True))


def score(logits_of: Callable[[slice], Tensor], rows: Tensor, targets: Tensor, temperature: float) -> Floats:
    """The logprob of each target under its row of logits. Rows may repeat, and are computed a few at a time."""
    logprobs = torch.empty(len(targets))
    for start in range(0, int(rows.max()) + 1, _SCORED_ROWS):
        chunk = _scale(logits_of(slice(start, start + _SCORED_ROWS)), temperature).log_softmax(-1)
        _require_finite(chunk.amax(-1))
        here = (rows >= start) & (rows < start + _SCORED_ROWS)
        logprobs[here] = chunk[rows[here] - start, targets[here]].cpu()
    return logprobs.numpy()


def _gumbel(randoms: Sequence[np.random.Generator], count: int) -> Tensor:
    """A row from each generator. Their own `gumbel` takes its logarithms one at a time."""
    uniform = np.empty((len(randoms), count))
    for random, row in zip(randoms, uniform, strict=True):
        random.random(out=row)
    # A draw of 0 would give infinite noise, which could choose an excluded token.
    return torch.from_numpy(1 - uniform).clamp_(max=_LAST_BELOW_ONE).log_().neg_().log_().neg_()


def _scale(logits: Tensor, temperature: float) -> Tensor:
    logits = logits.float()
    if temperature == 1:
        return logits
    # Shifted first, so that a temperature close to 0 overflows nothing.
    return (logits - logits.amax(-1, keepdim=True)).div_(max(temperature, torch.finfo(torch.float32).tiny))


def _truncate(logits: Tensor, distribution: Distribution) -> Tensor:
    """Sets to -inf what top-k and then top-p exclude. Ties with the last token kept are kept."""
    vocabulary = logits.shape[1]
    top_k, top_p = min(distribution.top_k or vocabulary, vocabulary), distribution.top_p or 1
    if top_k == vocabulary and top_p == 1:
        return logits
    probabilities = logits.softmax(-1)
    if top_k < vocabulary:
        likeliest = probabilities.topk(top_k).values
        wanted = top_p * likeliest.sum(-1, keepdim=True)
    else:
        likeliest = probabilities.topk(min(_USUAL_NUCLEUS, vocabulary)).values
        wanted = likeliest.new_tensor(top_p)
        if (likeliest.sum(-1) < wanted).any():
            likeliest = probabilities.sort(descending=True).values
    if top_p < 1:
        last = (likeliest.cumsum(-1)[:, :-1] < wanted).sum(-1, keepdim=True)
        likeliest = likeliest.gather(1, last)
    return logits.masked_fill(probabilities < likeliest[:, -1:], -torch.inf)


def _require_finite(values: Tensor) -> None:
    if not values.isfinite().all():
        raise RunError("the model's logits are not finite; its weights may have diverged")
