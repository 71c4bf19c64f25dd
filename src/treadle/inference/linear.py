"""Faster linear layers for the few rows of a decode step on a CPU.

At such sizes, equal ways of writing a matrix product differ in speed by two times or so, and which wins depends on
the processor. So each is timed on the engine's real work, and the fastest is kept.
"""

import math
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

import torch
from torch import Tensor, nn

from treadle.models.loading import LoadedModel

_Product = Callable[[Tensor, Tensor], Tensor]

_ROW_BOUNDS = (1, 3, 7, 15, 32, 48, 64)
"""Each range of row counts has its own winner. Beyond the last, the plain product is best."""
_FIRST_TRIALS = 3
_TURNS_BETWEEN_TRIALS = 40
_STRIP = 32


def with_tuned_products(policy: LoadedModel) -> LoadedModel:
    """A second tree of modules over the very same weights. The original, which a trainer may use, is untouched."""
    if policy.device.type != "cpu":
        return policy
    module = policy.module
    contests: defaultdict[tuple[torch.Size, int], _Contest] = defaultdict(_Contest)
    substitutes = {id(shared): shared for shared in (*module.parameters(), *module.buffers(), module.config)}
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.out_features % _STRIP == 0:
            substitutes[id(layer)] = _TunedLinear(layer, contests)
    return replace(policy, module=deepcopy(module, substitutes))


def _weight_first(rows: Tensor, weight: Tensor) -> Tensor:
    return (weight @ rows.T.contiguous()).T.contiguous()


def _in_strips(rows: Tensor, weight: Tensor) -> Tensor:
    """Strips of the weight are small enough to be multiplied where they lie, without being packed first."""
    strips = weight.reshape(-1, _STRIP, weight.shape[1])
    return torch.bmm(rows.expand(len(strips), -1, -1), strips.mT).transpose(0, 1).flatten(1)


PRODUCTS: tuple[_Product, ...] = (nn.functional.linear, _weight_first, _in_strips)


class _Contest:
    """For one shape of weight and about one number of rows.

    A busy machine spoils timings, so only each product's best time counts, and all get another try now and then.
    """

    def __init__(self) -> None:
        self._best_seconds = [math.inf] * len(PRODUCTS)
        self._winner = PRODUCTS[0]
        self._calls = 0

    def multiply(self, rows: Tensor, weight: Tensor) -> Tensor:
        turn, entrant = divmod(self._calls, len(PRODUCTS))
        self._calls += 1
        if turn >= _FIRST_TRIALS and turn % _TURNS_BETWEEN_TRIALS:
            return self._winner(rows, weight)
        began = time.perf_counter()
        result = PRODUCTS[entrant](rows, weight)
        self._best_seconds[entrant] = min(self._best_seconds[entrant], time.perf_counter() - began)
        self._winner = PRODUCTS[self._best_seconds.index(min(self._best_seconds))]
        return result


class _TunedLinear(nn.Linear):
    def __init__(self, layer: nn.Linear, contests: dict[tuple[torch.Size, int], _Contest]) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self._contests = contests

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        count = input.numel() // self.in_features
        if not 0 < count <= _ROW_BOUNDS[-1]:
            return nn.functional.linear(input, weight, bias)
        contest = self._contests[weight.shape, bisect_left(_ROW_BOUNDS, count)]
        output = contest.multiply(input.reshape(count, -1), weight)
        return (output if bias is None else output + bias).view(*input.shape[:-1], -1)
