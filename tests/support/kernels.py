"""The C kernels in tests."""

import os
import shutil
from contextlib import contextmanager

import pytest
import torch

from treadle.models.native import build, cached_attention, products, rms_norm

needs_kernels = pytest.mark.skipif(
    not torch.backends.cpu.get_cpu_capability().startswith("AVX") or not (shutil.which("gcc") or os.environ.get("CI")),
    reason="needs gcc and a processor with AVX2",
)


@contextmanager
def forget_kernels():
    """A process builds each kernel once, and these tests change how."""

    def forget():
        for made in (build._report, cached_attention.cached_attention, products._kernel, rms_norm._kernel):
            made.cache_clear()

    forget()
    try:
        yield
    finally:
        forget()
