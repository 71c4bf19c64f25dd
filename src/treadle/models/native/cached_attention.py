"""Attention of a few queries over the KV cache, without gathering its keys."""

import math
from collections.abc import Callable
from ctypes import c_float, c_int64, c_void_p

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from treadle.models.native.build import Unavailable, build, if_available
from treadle.models.native.calls import address, agree, call, probes

Attention = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, float, Tensor], None]


@if_available
def cached_attention(heads: int, kv_heads: int, width: int) -> Attention:
    """Writes to `out` the rows of one `AttentionBatch`, whose indices it trusts.

    `query` and `out` are [N, heads, width], and `cached` is [slots, kv_heads, 2 * width], with keys before values.
    """
    parameters = [c_void_p] * 6 + [c_int64] * 3 + [c_float, c_int64]
    kernel = build("cached_attention", parameters, kv_heads=kv_heads, repeats=heads // kv_heads, width=width)

    def attend(
        query: Tensor, cached: Tensor, rows: Tensor, slots: Tensor, visible: Tensor, scaling: float, out: Tensor
    ) -> None:
        indices = (address(rows, torch.int64), address(slots, torch.int64), address(visible, torch.bool))
        call(kernel, address(query), address(cached), *indices, address(out), *visible.shape, scaling)

    query, cached, chances = probes((20, heads, width), (37, kv_heads, 2 * width), (1, 20, 37))
    slots, visible, out = torch.arange(37).flip(0), chances > 0, torch.empty_like(query)
    attend(query, cached, torch.arange(20), slots, visible, 1 / math.sqrt(width), out)
    key, value = cached[slots].transpose(0, 1).chunk(2, -1)
    expected = scaled_dot_product_attention(query.transpose(0, 1), key, value, visible, enable_gqa=True)
    if not agree(out, expected.transpose(0, 1)):
        raise Unavailable("the kernel for attention over the cache disagrees with torch on a probe")
    return attend
