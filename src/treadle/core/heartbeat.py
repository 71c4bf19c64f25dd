"""How a launcher tells a frozen process from a busy one: a thread of the process sends it datagrams on loopback.

No file is involved, so it works on a full disk. No descriptor is inherited, so it works under torchrun.
"""

import os
import socket
import threading
import time
from contextlib import suppress

_VARIABLE = "TREADLE_HEARTBEAT_PORT"
_LOOPBACK = "127.0.0.1"
_BEAT_SECONDS = 0.5
_LONGEST_COUNTED_GAP = 1.0


def start_heartbeat() -> None:
    """Does nothing unless a launcher listens. The variable is removed, so that no child beats in this one's place."""
    if port := os.environ.pop(_VARIABLE, None):
        threading.Thread(target=_beat, args=(int(port),), name="treadle-heartbeat", daemon=True).start()


def _beat(port: int) -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        while True:
            with suppress(OSError):
                sender.sendto(b".", (_LOOPBACK, port))
            time.sleep(_BEAT_SECONDS)


class HeartbeatListener:
    """Hears the process that is started with `env`. It must be closed."""

    def __init__(self) -> None:
        self._socket = socket.socket(type=socket.SOCK_DGRAM)
        self._socket.bind((_LOOPBACK, 0))
        self._socket.setblocking(False)
        self.env = {_VARIABLE: str(self._socket.getsockname()[1])}
        self._silence, self._asked = 0.0, time.monotonic()

    def silence(self) -> float:
        """Seconds since the last beat. Ask often: a long gap is this process's own stall, and counts as short."""
        before, self._asked = self._asked, time.monotonic()
        self._silence += min(self._asked - before, _LONGEST_COUNTED_GAP)
        with suppress(BlockingIOError):
            while True:
                self._socket.recv(1)
                self._silence = 0
        return self._silence

    def close(self) -> None:
        self._socket.close()
