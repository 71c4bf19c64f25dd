"""Tree attention as one fused kernel, for CUDA. Flex attention has no backward pass on other devices."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from treadle.models.attention import AttentionLayer

BLOCK = 128
_LEAST_TOKENS = 2 * BLOCK
"""A dimension of 1, here the number of blocks, would get a compilation of its own."""


class FlexTreeAttention:
    """Computes what `TreeAttention` does, skipping each pair of blocks in which no token sees another."""

    def __init__(self, depths: Tensor, subtree_end: Tensor) -> None:
        self._depths = depths
        self._subtree_end = subtree_end
        self._masks: dict[int | None, BlockMask] = {}

    def __call__(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layer.sliding_window not in self._masks:
            self._masks[layer.sliding_window] = tree_block_mask(self._depths, self._subtree_end, layer.sliding_window)
        mask, length = self._masks[layer.sliding_window], query.shape[2]
        padded = (_padded(states, mask.shape[-1]) for states in (query, key, value))
        cap = _soft_cap(layer.softcap) if layer.softcap else None
        output: Tensor = _kernel()(*padded, score_mod=cap, block_mask=mask, scale=layer.scaling, enable_gqa=True)
        return output[:, :, :length].transpose(1, 2)


def _padded(states: Tensor, size: int) -> Tensor:
    """Always with the same layout and need for a gradient: each variant is compiled apart, and torch allows only 8."""
    _, heads, length, width = states.shape
    padded = torch.cat([states, states.new_zeros(1, heads, size - length, width)], dim=2)
    return padded.requires_grad_(torch.is_grad_enabled())


def tree_block_mask(depths: Tensor, subtree_end: Tensor, window: int | None) -> BlockMask:
    """For the tokens padded to whole blocks. It is built from each block's extremes, never from pairs of tokens."""
    length = len(depths)
    size = max(length + -length % BLOCK, _LEAST_TOKENS)
    # A padding token is a tree of its own.
    ends = torch.cat([subtree_end, torch.arange(length + 1, size + 1, device=depths.device)]).int()
    depths = pad(depths, (0, size - length)).int()
    too_shallow = depths - (window or size)

    def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (k <= q) & (q < ends[k]) & (depths[k] > too_shallow[q])

    # Rows are blocks of queries, and columns blocks of keys.
    starts = torch.arange(0, size, BLOCK, device=depths.device)
    first_query = starts[:, None]
    least_end, most_end = ends.view(-1, BLOCK).aminmax(dim=1)
    least_depth, most_depth = depths.view(-1, BLOCK).aminmax(dim=1)
    least_bound, most_bound = too_shallow.view(-1, BLOCK).aminmax(dim=1, keepdim=True)
    some = (starts <= first_query) & (first_query < most_end) & (most_depth > least_bound)
    every = (starts < first_query) & (first_query + BLOCK <= least_end) & (least_depth > most_bound)
    return BlockMask.from_kv_blocks(*_listed(some & ~every), *_listed(every), BLOCK_SIZE=BLOCK, mask_mod=sees)


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each row, how many columns are chosen, and all columns with the chosen ones first."""
    flags = chosen[None, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()


@cache
def _soft_cap(cap: float) -> Callable[..., Tensor]:
    return lambda score, *_: torch.tanh(score / cap) * cap


@cache
def _kernel() -> Any:
    # Without `fullgraph`, a failure to compile would fall back silently to a form that holds all N x N scores.
    return torch.compile(flex_attention, fullgraph=True)
