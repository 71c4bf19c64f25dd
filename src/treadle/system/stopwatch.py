"""Measures the time that one episode takes, apart from the others on its event loop.

Synchronous code blocks the whole loop. Such a stretch is charged to the stopwatches around the code that ran, and all
other stopwatches stand still for it.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self, TypeVar

_LONGEST_TURN_SECONDS = 0.01
_SHORTEST_TIMER_SECONDS = 0.005

T = TypeVar("T")


class _Blocking(threading.local):
    """The time for which synchronous code has blocked this thread's event loop."""

    total = 0.0
    """The seconds of all finished stretches."""
    since: float | None = None
    """When the current stretch began."""


_blocking = _Blocking()
_running: ContextVar[tuple["Stopwatch", ...]] = ContextVar("stopwatches", default=())


class Stopwatch:
    """Counts seconds inside `with`, for the current task and those that it starts. Entered again, it carries on."""

    def __init__(self, *, can_pause: bool = False) -> None:
        self._can_pause = can_pause
        self._counted = 0.0
        self._own = 0.0  # The seconds of finished stretches that were its own.
        self._started: float | None = None
        self._holds = 1  # One for being outside `with`, and one for each `queueing` block.

    @property
    def seconds(self) -> float:
        return self._counted if self._started is None else self._counted + self._now() - self._started

    def __enter__(self) -> Self:
        self._token = _running.set((*_running.get(), self))
        self._hold(-1)
        return self

    def __exit__(self, *_: object) -> None:
        self._hold(+1)
        _running.reset(self._token)

    def _hold(self, change: int) -> None:
        self._holds += change
        self._counted = self.seconds
        self._started = None if self._holds else self._now()

    def _now(self) -> float:
        """Returns a clock that leaves out other tasks' stretches. An unfinished stretch is the reader's, and counts."""
        return time.monotonic() - _blocking.total + self._own


async def within(
    seconds: float | None, work: Awaitable[T], error: Callable[[], Exception], stopwatch: Stopwatch | None = None
) -> T:
    """Awaits `work`, and raises `error()` once the stopwatch (by default a new one) shows `seconds`."""
    if seconds is None:
        return await work
    clock, timeout = stopwatch or Stopwatch(), asyncio.timeout(None)
    alarm = _Alarm(seconds, clock, timeout)
    try:
        with clock:
            async with timeout:
                return await work
    except TimeoutError:
        if timeout.expired():
            raise error() from None
        raise
    finally:
        alarm.timer.cancel()


class _Alarm:
    """Expires `timeout` once `clock` shows `seconds`. A closure would be a cycle, and keep the task's result alive."""

    def __init__(self, seconds: float, clock: Stopwatch, timeout: asyncio.Timeout) -> None:
        self._seconds, self._clock, self._timeout = seconds, clock, timeout
        self._loop = asyncio.get_running_loop()
        self.timer = self._loop.call_later(seconds - clock.seconds, self._ring)

    def _ring(self) -> None:
        if (left := self._seconds - self._clock.seconds) > 0:
            self.timer = self._loop.call_later(max(left, _SHORTEST_TIMER_SECONDS), self._ring)
        else:
            self._timeout.reschedule(self._loop.time())


def begin_blocking() -> None:
    """Marks the start of a synchronous stretch of the current task. Stretches do not nest."""
    _blocking.since = time.monotonic()


def end_blocking() -> None:
    """Ends the current stretch, and charges it to the current task's stopwatches."""
    since, _blocking.since = _blocking.since, None
    if since is not None:
        seconds = time.monotonic() - since
        _blocking.total += seconds
        for stopwatch in _running.get():
            stopwatch._own += seconds


async def share_loop() -> None:
    """Gives timers, signals and other episodes their turn, if the current stretch has kept them waiting."""
    since = _blocking.since
    if since is not None and time.monotonic() - since > _LONGEST_TURN_SECONDS:
        await asyncio.sleep(0)


@contextmanager
def queueing(*, is_bounded: bool = False) -> Iterator[None]:
    """Leaves a wait whose length depends on the load out of the agent's `max_seconds`.

    A wait that `is_bounded` by a deadline of its own is left out of the hook's and the episode's deadlines too.
    """
    paused = [stopwatch for stopwatch in _running.get() if is_bounded or stopwatch._can_pause]
    for stopwatch in paused:
        stopwatch._hold(+1)
    try:
        yield
    finally:
        for stopwatch in paused:
            stopwatch._hold(-1)
