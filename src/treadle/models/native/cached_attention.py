"""Attention over the KV cache, without gathering its keys."""

import math
import struct
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from treadle.models.native.build import Unavailable, if_available
from treadle.models.native.calls import address, agree, probes
from treadle.models.native.in_turn import Call, Deferred, integers, run_in_turn

_NO_WINDOW = 1 << 62


class CacheKernel:
    def __init__(self, heads: int, kv_heads: int, width: int) -> None:
        self._kernel = Deferred("cached_attention", kv_heads=kv_heads, repeats=heads // kv_heads, width=width)
        self._heads, self._width = (heads, kv_heads, kv_heads), width

    def operands(self, queries: Tensor, slots: Tensor, states: Sequence[Tensor], out: Tensor) -> bytes:
        """What the layers of a pass can share. The kernel trusts the indices.

        `slots` holds sequences end to end. Each of the N `queries` is its row, where its sequence starts in `slots`,
        its position, and how much of the sequence it may see. It is fastest if those with most in common are neighbours.
        `states` are the query, key and value, each [1, its heads, N, width], and `out` is [1, N, heads, width].
        """
        fields = [address(queries, torch.int64), len(queries), address(slots, torch.int64), address(out)]
        for each, heads in zip(states, self._heads, strict=True):
            is_expected = each.shape == (1, heads, len(queries), self._width) and each.stride(3) == 1
            if not is_expected or each.dtype is not torch.float32:
                raise ValueError(f"attention over the cache was not built for {each.dtype} of {each.shape}")
            fields += [each.data_ptr(), *each.stride()[1:3]]
        return integers(fields)

    def call(self, operands: bytes, cached: Tensor, scaling: float, window: int | None) -> Call:
        """Writes the keys and values to `cached`, which is [slots, kv_heads, 2 * width], and then attends."""
        return self._kernel(operands + struct.pack("Pqd", address(cached), window or _NO_WINDOW, scaling))


@if_available
def cached_attention(heads: int, kv_heads: int, width: int) -> CacheKernel:
    kernel, count, length = CacheKernel(heads, kv_heads, width), 20, 75
    query, new, cached = probes((1, heads, count, width), (2, 1, kv_heads, count, width), (length, kv_heads, 2 * width))
    slots, out = torch.arange(length).flip(0), torch.empty(1, count, heads, width)
    queries = torch.tensor([(row, 0, position, position + 1) for row, position in enumerate(range(length)[-count:])])
    key, value = torch.cat([cached[slots[:-count]].view(-1, 1, kv_heads, 2, width).permute(3, 1, 2, 0, 4), new], 3)
    run_in_turn([kernel.call(kernel.operands(queries, slots, (query, *new), out), cached, 1 / math.sqrt(width), None)])
    visible = torch.arange(length) < queries[:, 3:]
    if not agree(out, scaled_dot_product_attention(query, key, value, visible, enable_gqa=True).transpose(1, 2)):
        raise Unavailable("the kernel for attention over the cache disagrees with torch on a probe")
    return kernel
