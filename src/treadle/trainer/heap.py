"""Keeps freed memory in the process, for training on a CPU.

By default glibc hands a step's activations and gradients back to the kernel, and the next step faults every page in
again. Torch's GPU allocator keeps its memory for the same reason.
"""

import ctypes
import platform

# From malloc.h; see mallopt(3).
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    """For the whole process. Call it before the model is loaded, which starts threads."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_ARENA_MAX, 1)  # So that the engine's thread and the trainer's reuse each other's memory.
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
