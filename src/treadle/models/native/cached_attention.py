"""Attention of a few queries over the KV cache, without gathering its keys."""

import math
from collections.abc import Callable, Sequence
from ctypes import Array, c_float, c_int64, c_void_p

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from treadle.models.native.build import Unavailable, build, if_available
from treadle.models.native.calls import address, agree, call, probes


class Pass:
    """The indices that the layers of a forward pass share. The kernel trusts them."""

    def __init__(self, new_slots: Tensor, batches: Sequence[tuple[Tensor, Tensor, Tensor]]) -> None:
        """A batch is the `rows`, `slots` and `visible` of an `AttentionBatch`."""
        self._alive, self.tokens = (new_slots, batches), len(new_slots)
        fields: list[int] = []
        for rows, slots, visible in batches:
            fields += [address(rows, torch.int64), address(slots, torch.int64), address(visible, torch.bool)]
            fields += visible.shape
        self.arguments = (address(new_slots, torch.int64), self.tokens, _struct(fields), len(batches))


Attention = Callable[[Pass, Sequence[Tensor], Tensor, float, Tensor], None]


@if_available
def cached_attention(heads: int, kv_heads: int, width: int) -> Attention:
    """Writes a pass's keys and values to `cached`, and then the rows of its batches to `out`.

    `states` are the query, key and value, each [1, its heads, N, width]. `out` is [1, N, heads, width], and `cached` is
    [slots, kv_heads, 2 * width], with keys before values.
    """
    parameters = [c_void_p, c_void_p, c_void_p, c_float, c_void_p, c_int64, c_void_p, c_int64, c_int64]
    kernel = build("cached_attention", parameters, kv_heads=kv_heads, repeats=heads // kv_heads, width=width)

    def attend(indices: Pass, states: Sequence[Tensor], cached: Tensor, scaling: float, out: Tensor) -> None:
        states = [each if each.stride(3) == 1 else each.contiguous() for each in states]
        fields: list[int] = []
        for each, count in zip(states, (heads, kv_heads, kv_heads), strict=True):
            if each.shape != (1, count, indices.tokens, width) or each.dtype is not torch.float32:
                raise ValueError(f"attention over the cache was not built for {each.dtype} of {each.shape}")
            fields += [each.data_ptr(), *each.stride()[1:3]]
        call(kernel, _struct(fields), address(cached), address(out), scaling, *indices.arguments)

    query, new, cached, chances = probes(
        (1, heads, 20, width), (2, 1, kv_heads, 20, width), (37, kv_heads, 2 * width), (1, 20, 37)
    )
    slots, visible, out = torch.arange(37).flip(0), chances > 0, torch.empty(1, 20, heads, width)
    key, value = torch.cat([new, cached[slots[20:]].view(17, 1, kv_heads, 2, width).permute(3, 1, 2, 0, 4)], 3)
    attend(Pass(slots[:20], [(torch.arange(20), slots, visible)]), (query, *new), cached, 1 / math.sqrt(width), out)
    if not agree(out, scaled_dot_product_attention(query, key, value, visible, enable_gqa=True).transpose(1, 2)):
        raise Unavailable("the kernel for attention over the cache disagrees with torch on a probe")
    return attend


def _struct(fields: list[int]) -> "Array[c_int64]":
    return (c_int64 * len(fields))(*fields)
