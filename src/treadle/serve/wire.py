"""What env clients and servers say to each other, and its socket. A message is one frame: `PROTOCOL`, then msgpack."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import msgspec
import zmq

from treadle.core.codec import from_wire, to_wire
from treadle.core.model_errors import FatalModelError
from treadle.core.trace import Failure
from treadle.system.access import wrong_token_message
from treadle.system.errors import RunError, TreadleError, UsageError, describe
from treadle.system.secrets import redact

PROTOCOL = b"treadle/1\n"

UNASKED = 0
"""The id of a reply to no request. With an error it fails every request; without, it only tests the connection."""

_MESSAGES_PER_TURN = 256
_COPIED_BYTES = 1 << 16
"""A longer frame is handed on as a view."""
_BYTES_PER_TURN = 1 << 22
# pyzmq's multipart methods work these out as enums for each frame, which takes longer than sending it.
_NO_WAIT, _NO_WAIT_AND_MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
WRONG_TOKEN = wrong_token_message("server")

Method = Literal["health", "info", "run", "cancel"]
T = TypeVar("T")
if TYPE_CHECKING:
    Part = bytes | memoryview
else:
    Part = memoryview  # msgspec then decodes a part as a view of its message, with no copy.


class ClientRequest(msgspec.Struct):
    """A client's message to a server.

    | method | body                               | parts of the reply                           |
    | health | the ids that the client awaits     | a `Health`                                   |
    | info   |                                    | an `EnvInfo`, once the workers have loaded   |
    | run    | a `RunRequest`                     | lists of episodes, in the order of the slots |
    | cancel |                                    | none: it withdraws the request with this id  |
    """

    id: int
    method: Method
    body: bytes = b""
    token: bytes = b""


class ServerReply(msgspec.Struct):
    id: int
    parts: Sequence[Part] = ()
    error: Failure | None = None
    fingerprint: str | None = None
    """A hash of the server's tasks, so that a client notices a server that came back with others."""


class Health(msgspec.Struct):
    ready: bool
    workers: int
    episodes: int
    """How many are running or waiting for a worker."""
    unknown: list[int]
    """The awaited ids that the server is not working on."""


class BadMessage(RunError):
    """Bytes that are not a message of this protocol."""


def pack(message: ClientRequest | ServerReply) -> bytes:
    return PROTOCOL + to_wire(message)


def unpack(frames: Sequence[Part], kind: type[T]) -> T:
    if len(frames) != 1 or frames[0][: len(PROTOCOL)] != PROTOCOL:
        raise BadMessage(
            f"expected a {PROTOCOL.decode().strip()} message, got {b''.join(frames)[:12]!r}; "
            "run the same version of Treadle on both sides"
        )
    return decode(memoryview(frames[0])[len(PROTOCOL) :], kind)


def decode(data: bytes | memoryview, kind: type[T]) -> T:
    try:
        return from_wire(data, kind)
    except msgspec.DecodeError as error:
        raise BadMessage(f"malformed message: {error}") from None


def as_failure(error: BaseException) -> Failure:
    """Returns an error as data, keeping as much of its class as callers act on."""
    kind = next((kind for kind in (FatalModelError, UsageError) if isinstance(error, kind)), RunError)
    return Failure(kind.__name__, redact(describe(error)))


def as_error(failure: Failure) -> TreadleError:
    kinds: dict[str, type[TreadleError]] = {kind.__name__: kind for kind in (FatalModelError, UsageError)}
    return kinds.get(failure.type, RunError)(failure.message)


class Socket:
    """A ZMQ socket on the event loop that loses no message.

    It hands each message to a callback, so there is no receive that a cancellation could interrupt.
    Its queues are unbounded, because a full ROUTER socket drops messages. The requests in flight bound them.
    """

    def __init__(self, kind: int, on_message: Callable[[list[Any]], None], silence_timeout: float) -> None:
        self._on_message = on_message
        self._loop = asyncio.get_running_loop()
        self._next_read: asyncio.Handle | None = None
        self._context = zmq.Context()
        self.raw = self._context.socket(kind)
        self.raw.sndhwm = self.raw.rcvhwm = 0
        # ZMQ's own thread answers these, so they end connections to lost hosts but not to busy ones.
        timeout_ms = min(int(silence_timeout * 1000), 2**31 - 1)
        self.raw.heartbeat_ivl, self.raw.heartbeat_timeout = timeout_ms // 4, timeout_ms // 2
        self._loop.add_reader(self.raw.fileno(), self._read_soon)
        self._read_soon()

    def send(self, *frames: bytes) -> None:
        # ZMQ signals only changes of state, and a send can use up the signal of a message that has arrived.
        self._read_soon()
        for frame in frames[:-1]:
            self.raw.send(frame, _NO_WAIT_AND_MORE)
        self.raw.send(frames[-1], _NO_WAIT)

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
        size = 0
        for _ in range(_MESSAGES_PER_TURN):
            try:
                frames = [self.raw.recv(_NO_WAIT, copy=False)]
            except zmq.Again:
                return
            while frames[-1].more:  # A message arrives whole.
                frames.append(self.raw.recv(_NO_WAIT, copy=False))
            self._on_message([frame.buffer if len(frame) > _COPIED_BYTES else frame.bytes for frame in frames])
            if (size := size + len(frames[-1])) > _BYTES_PER_TURN:
                break
        self._read_soon()
