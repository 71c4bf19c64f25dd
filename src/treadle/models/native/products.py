"""Matrix products for the few rows of a decode step."""

from collections.abc import Sequence
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor

from treadle.models.native.build import Unavailable, build, if_available
from treadle.models.native.calls import MULTIPLE, address, agree, call, probes, suits_kernels
from treadle.models.native.matmul import is_blas_slow, matmul

_FEWEST_ROWS = 3
"""Fewer only wait for the weight to be read, which torch does as fast unless its BLAS is slow."""
_MOST_ROWS, _MOST_ROWS_IN_CACHE, _CACHED_FLOATS = 64, 160, 1 << 18
"""Beyond these, torch's packing of the weight pays. The second holds while the rows fit in a core's own cache."""


def has_kernel(weight: Tensor) -> bool:
    return suits_kernels(weight) and len(weight) % MULTIPLE == 0 and _kernel(weight.shape[1]) is not None


def multiply(rows: Tensor, weights: Sequence[Tensor], outs: Sequence[Tensor]) -> None:
    """Writes `rows @ weight.T` to the `out` of each weight. All are matrices, and `rows` and `outs` contiguous."""
    inputs = rows.shape[1]
    if not (suits_kernels(rows) and (kernel := _kernel(inputs)) and kernel.took(rows, weights, outs)):
        for weight, out in zip(weights, outs, strict=True):
            matmul(rows, weight, out)


class _Kernel:
    def __init__(self, inputs: int) -> None:
        self._function = build("linear", [c_void_p, c_int64, c_void_p, c_int64, c_int64], inputs=inputs)
        self.fewest_rows = 1 if is_blas_slow() else _FEWEST_ROWS
        self.most_rows = max(_MOST_ROWS, min(_MOST_ROWS_IN_CACHE, _CACHED_FLOATS // inputs))

    def took(self, rows: Tensor, weights: Sequence[Tensor], outs: Sequence[Tensor]) -> bool:
        count, inputs = rows.shape
        products: list[int] = []
        if not self.fewest_rows <= count <= self.most_rows:
            return False
        for weight, out in zip(weights, outs, strict=True):
            outputs, width = weight.shape
            if outputs % MULTIPLE or width != inputs or out.shape != (count, outputs) or not weight.is_contiguous():
                return False
            products += (address(weight), address(out), outputs)
        call(self._function, address(rows), count, (c_int64 * len(products))(*products), len(weights))
        return True


@if_available
def _kernel(inputs: int) -> _Kernel:
    kernel = _Kernel(inputs)
    rows, *weights = probes((kernel.most_rows, inputs), (MULTIPLE, inputs), (2 * MULTIPLE, inputs))
    for count in (kernel.fewest_rows, 16, 30, 41, len(rows)):
        outs = [torch.zeros(count, len(weight)) for weight in weights]
        kernel.took(rows[:count], weights, outs)
        if not agree(torch.cat(outs, 1), rows[:count] @ torch.cat(weights).T):
            raise Unavailable("the kernel for matrix products disagrees with torch on a probe")
    return kernel
