"""Matrix products for the few rows of a decode step."""

import math
from collections.abc import Callable
from ctypes import c_int64, c_void_p

from torch import Tensor
from torch.nn.functional import linear

from treadle.models.native.build import Unavailable, build, if_available
from treadle.models.native.calls import MULTIPLE, address, agree, call, probes, suits_kernels

Multiply = Callable[[Tensor, Tensor], Tensor]
"""From rows [..., inputs] and a weight [outputs, inputs] to [..., outputs]."""

_FEWEST_ROWS = 3
"""Fewer only wait for the weight to be read, which torch does as fast."""
_MOST_ROWS, _MOST_ROWS_IN_CACHE, _CACHED_FLOATS = 64, 160, 1 << 18
"""Beyond these, torch's packing of the weight pays. The second holds while the rows fit in a core's own cache."""


def product_for(weight: Tensor) -> Multiply:
    """torch's own `linear`, if there is no kernel for such a weight."""
    return (suits_kernels(weight) and len(weight) % MULTIPLE == 0 and _product(weight.shape[1])) or linear


@if_available
def _product(inputs: int) -> Multiply:
    kernel = build("linear", [c_void_p] * 3 + [c_int64] * 3, inputs=inputs)
    most_rows = max(_MOST_ROWS, min(_MOST_ROWS_IN_CACHE, _CACHED_FLOATS // inputs))

    def multiply(rows: Tensor, weight: Tensor) -> Tensor:
        (*leading, width), (outputs, weight_width) = rows.shape, weight.shape
        count, fits = math.prod(leading), width == weight_width == inputs and outputs % MULTIPLE == 0
        if not (fits and _FEWEST_ROWS <= count <= most_rows):
            return linear(rows, weight)
        rows, weight, out = rows.contiguous(), weight.contiguous(), rows.new_empty(*leading, outputs)
        call(kernel, address(rows), address(weight), out.data_ptr(), count, outputs)
        return out

    rows, weight = probes((most_rows, inputs), (2 * MULTIPLE, inputs))
    if not all(agree(multiply(rows[:n], weight), linear(rows[:n], weight)) for n in (3, 16, 30, 41, most_rows)):
        raise Unavailable("the kernel for matrix products disagrees with torch on a probe")
    return multiply
