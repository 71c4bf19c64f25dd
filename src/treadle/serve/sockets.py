"""A ZMQ socket on the event loop that loses no message."""

import asyncio
from collections.abc import Callable

import zmq

_MESSAGES_PER_TURN = 256


class Socket:
    """Hands each message to a callback, so there is no receive that a cancellation could interrupt.

    Its queues are unbounded, because a full ROUTER socket drops messages. The requests in flight bound them.
    """

    def __init__(self, kind: int, on_message: Callable[[list[bytes]], None], silence_timeout: float) -> None:
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._next_read: asyncio.Handle | None = None
        self._context = zmq.Context()
        self.raw = self._context.socket(kind)
        self.raw.sndhwm = self.raw.rcvhwm = 0
        # ZMQ's own thread answers these, so they end connections to lost hosts but not to busy peers.
        timeout_ms = min(int(silence_timeout * 1000), 2**31 - 1)
        self.raw.heartbeat_ivl, self.raw.heartbeat_timeout = timeout_ms // 4, timeout_ms // 2
        self._loop.add_reader(self.raw.fileno(), self._read_soon)
        self._read_soon()

    def send(self, *frames: bytes) -> None:
        # ZMQ signals only changes of state, and a send can use up the signal of a message that has arrived.
        self._read_soon()
        self.raw.send_multipart(frames, zmq.NOBLOCK)

    def close(self, linger_ms: int = 0) -> None:
        if self._next_read:
            self._next_read.cancel()
        self._loop.remove_reader(self.raw.fileno())
        self._context.destroy(linger_ms)

    def _read_soon(self) -> None:
        if self._next_read is None:
            self._next_read = self._loop.call_soon(self._read)

    def _read(self) -> None:
        self._next_read = None
        for _ in range(_MESSAGES_PER_TURN):
            try:
                frames = self.raw.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return
            self._on_message(frames)
        self._read_soon()
