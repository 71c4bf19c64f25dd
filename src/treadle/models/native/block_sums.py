"""How much probability each block of the vocabulary holds, without writing a softmax out."""

from collections.abc import Callable
from ctypes import c_int64, c_void_p

import torch
from torch import Tensor
from torch.nn.functional import pad

from treadle.models.native.build import Unavailable, build, if_available
from treadle.models.native.calls import MULTIPLE, address, agree, call, probes, suits_kernels

BLOCK = 256


def block_logsumexp(logits: Tensor) -> Tensor:
    """From [rows, vocabulary] to [rows, blocks] in double precision. The last block may be short."""
    kernel = suits_kernels(logits) and _kernel()
    return kernel(logits.contiguous()) if kernel else _by_torch(logits)


def _by_torch(logits: Tensor) -> Tensor:
    if missing := -logits.shape[1] % BLOCK:
        logits = pad(logits, (0, missing), value=-torch.inf)
    blocks = logits.reshape(len(logits), -1, BLOCK)
    peaks = blocks.amax(-1).clamp_(min=torch.finfo(logits.dtype).min)  # A block may be all -inf.
    return _joined(peaks, (blocks - peaks[..., None]).exp_().sum(-1))


def _joined(peaks: Tensor, sums: Tensor) -> Tensor:
    return sums.cpu().double().log_().add_(peaks.cpu())


@if_available
def _kernel() -> Callable[[Tensor], Tensor]:
    function = build("block_sums", [c_void_p, c_int64, c_int64, c_void_p, c_void_p, c_int64], block=BLOCK)

    def kernel(logits: Tensor) -> Tensor:
        rows, width = logits.shape
        peaks, sums = logits.new_empty(2, rows, -(-width // BLOCK))
        call(function, address(logits), rows, width, address(peaks), address(sums))
        return _joined(peaks, sums)

    (logits,) = probes((3, 2 * BLOCK + MULTIPLE))
    if not agree(kernel(logits), _by_torch(logits)):
        raise Unavailable("the kernel for sampling disagrees with torch on a probe")
    return kernel
