"""Lets the GPU benchmark's processes get ready side by side, and be timed one at a time."""

import fcntl
import os
import tempfile
from pathlib import Path
from typing import Self


class Turn:
    """Enter it to get ready. Whoever holds a turn ends, or is ended by the harness's timeout."""

    def __enter__(self) -> Self:
        self._file = Path(tempfile.gettempdir(), f"treadle-gpu-benchmark-{os.getuid()}.lock").open("a")
        fcntl.flock(self._file, fcntl.LOCK_SH)
        return self

    def take(self) -> None:
        """Returns once no other process is getting ready or being timed."""
        fcntl.flock(self._file, fcntl.LOCK_UN)
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def __exit__(self, *_: object) -> None:
        self._file.close()
