"""The engine's own view of a model on a CPU, in which the small operations of a decode step are faster."""

from collections import defaultdict
from copy import deepcopy
from dataclasses import replace

from torch import Tensor, nn
from torch.overrides import has_torch_function

from treadle.inference.linear import Contest, Contests, TunedLinear
from treadle.inference.replay.layers import replay_layers
from treadle.models.loading import LoadedModel
from treadle.models.native.products import Multiply, product_for

_ANY_LAYOUT = ("gate_proj", "up_proj")
"""Their outputs meet only each other, element by element, so they need not be copied into row order."""


def with_cpu_modules(policy: LoadedModel) -> LoadedModel:
    """A second tree of modules over the very same weights. The original, which a trainer may use, is untouched."""
    if policy.device.type != "cpu":
        return policy
    module = policy.module
    contests: Contests = defaultdict(Contest)
    substitutes = {id(shared): shared for shared in (*module.parameters(), *module.buffers(), module.config)}
    linears = {name: layer for name, layer in module.named_modules() if type(layer) is nn.Linear}
    products = {name: product_for(layer.weight) for name, layer in linears.items()}
    has_kernels = any(multiply is not nn.functional.linear for multiply in products.values())
    for name, layer in linears.items():
        if has_kernels:
            substitutes[id(layer)] = _KernelLinear(layer, products[name])
        elif layer.out_features % 32 == 0:
            substitutes[id(layer)] = TunedLinear(layer, contests, any_layout=name.endswith(_ANY_LAYOUT))
    copy = replace(policy, module=deepcopy(module, substitutes))
    if has_kernels:
        replay_layers(copy)
    return copy


class _KernelLinear(nn.Linear):
    def __init__(self, layer: nn.Linear, multiply: Multiply) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self._multiply = multiply

    def forward(self, input: Tensor) -> Tensor:
        if has_torch_function((input,)):  # A recording would not see the kernel.
            return super().forward(input)
        output = self._multiply(input, self.weight)
        return output if self.bias is None else output.add_(self.bias)
