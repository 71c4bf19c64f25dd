"""Products on AMX keep the precision of fp32. The other tests of kernels also run on it, where there is one."""

import subprocess
import sys

import pytest
import torch

from tests.models.test_native import drawn, multiplied
from tests.support.kernels import WITHOUT_TILES, forget_kernels, needs_kernels
from treadle.models.native.build import has_tiles

pytestmark = [needs_kernels, pytest.mark.skipif(not has_tiles(), reason="needs a processor with AMX")]

ROUNDING = 2**-24


@pytest.mark.parametrize("scale", [1, 2.0**-80, 2.0**100])
def test_every_bit_of_either_factor_reaches_the_product(scale):
    values, identity = scale * drawn(64, 64), torch.eye(64)
    assert torch.equal(multiplied(values, identity), values)
    assert torch.equal(multiplied(identity, values), values.T)


def test_a_lone_product_is_within_a_few_roundings_and_has_no_bias():
    rows, weight = torch.zeros(160, 32), torch.zeros(1024, 32)
    rows[:, 5], weight[:, 5] = drawn(160).abs(), drawn(1024).abs()
    errors = multiplied(rows, weight) / (rows.double() @ weight.double().T) - 1
    assert errors.abs().max() < 8 * ROUNDING
    assert errors.mean().abs() < 0.1 * ROUNDING


@pytest.mark.parametrize("inputs", [64, 576, 4096])
@pytest.mark.parametrize("signs", [torch.clone, torch.abs])
def test_a_sum_is_closer_to_the_exact_one_than_on_vectors(monkeypatch, inputs, signs):
    rows, weight = signs(drawn(64, inputs)), signs(drawn(256, inputs))
    exact, on_tiles = rows.double() @ weight.double().T, multiplied(rows, weight)
    monkeypatch.setenv("CC", WITHOUT_TILES)
    with forget_kernels():
        assert not has_tiles()
        assert (on_tiles - exact).norm() < 0.9 * (multiplied(rows, weight) - exact).norm()


@pytest.mark.parametrize("bits", [0x7FC00000, 0x7FFFFFFF, 0x7F800001, -1, 0x7F800000])
def test_what_is_not_finite_is_not_hidden_and_does_not_spread(bits):
    rows, weight = drawn(20, 64), drawn(32, 64)
    rows.view(torch.int32)[3, 7] = weight.view(torch.int32)[18, 60] = bits
    assert torch.equal(multiplied(rows, weight).isfinite(), (rows @ weight.T).isfinite())


# Linux refuses tiles to a process with a signal stack that could not hold them.
REFUSED = """
import ctypes
stack = ctypes.create_string_buffer(6000)
assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0

import torch
from treadle.models.native import build, products
assert not build.has_tiles() and products.has_kernel(torch.ones(16, 64))
"""


def test_a_process_that_is_refused_tiles_uses_vectors():
    subprocess.run([sys.executable, "-c", REFUSED], check=True, timeout=120)
