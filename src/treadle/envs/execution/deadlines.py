"""Calls users' code under a deadline. A watchdog interrupts synchronous code that overruns it or blocks Ctrl-C."""

import asyncio
import ctypes
import gc
import inspect
import os
import signal
import sys
import threading
import time
import traceback
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Generator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial
from types import FrameType
from typing import Any, Self, TypeVar

from treadle.envs.hooks import Hook
from treadle.system.errors import TreadleError, UsageError
from treadle.system.stopwatch import begin_blocking, end_blocking, within

T = TypeVar("T")
Watch = Callable[[str | None, float], None]
"""Is told the name and the seconds of each synchronous stretch of users' code as it begins, and None once none runs."""

_NOT_YIELDED = object()
# SIGALRM belongs to hooks such as maths checkers. This one is rarely used, and harmless if it strays.
_SIGNAL = signal.SIGURG
_TICK_SECONDS = 0.05
_TICKS_BETWEEN_QUERY_INTERRUPTS = 10
_CTRL_C_PATIENCE_SECONDS = 1
_on_main_thread: set["Watchdog"] = set()


class HookTimeout(TreadleError):
    """A hook missed its deadline."""

    def __init__(self, name: str, seconds: float, flag: str) -> None:
        super().__init__(f"{name} did not finish in {seconds:g} s ({flag})")
        self.seconds = seconds


def forget_cancellation(task: asyncio.Task[Any]) -> None:
    """Makes a cancelled task drop its error, whose frames would keep the task and its traces in memory."""
    if task.cancelled():
        with suppress(asyncio.CancelledError):
            task.result()


class Deadlines:
    """Gives each call `seconds`, which the user sets with `flag`. `watch` keeps an outside supervisor informed."""

    def __init__(self, watchdog: "Watchdog", seconds: float, flag: str, watch: Watch | None = None) -> None:
        self._watchdog, self._seconds, self._flag, self._watch = watchdog, seconds, flag, watch
        self._watching: str | None = None

    @property
    def is_watching(self) -> bool:
        """Whether the caller is itself running under a deadline."""
        return self._watching is not None

    async def call(self, name: str, function: Callable[..., Any], /, **arguments: Any) -> Any:
        result = self.call_sync(name, partial(function, **arguments))
        if inspect.isawaitable(result):
            return await within(self._seconds, self.watched(name, result), partial(self._missed, name))
        return result

    async def call_hook(self, hook: Hook, available: Mapping[str, Any]) -> Any:
        return await self.call(hook.name, hook.function, **hook.arguments(available))

    def call_sync(self, name: str, call: Callable[[], T]) -> T:
        outer = self._watching
        if outer is None:
            begin_blocking()
        try:
            try:
                self._switch_to(name)
                return call()
            finally:
                self._switch_to(outer)
        except Overrun:
            self._watchdog.disarm()  # The interrupt may have landed in the switch above.
            self._switch_to(outer)
            raise self._missed(name) from None
        except SystemExit as error:
            raise RuntimeError(f"{name} called exit({error.code!r})") from error
        finally:
            if outer is None:
                end_blocking()

    @types.coroutine
    def watched(self, name: str, awaitable: Awaitable[T]) -> Generator[Any, Any, T]:
        """Awaits with the watchdog armed for each step, since async code can spin between its awaits too."""
        steps: Any = awaitable if inspect.isgenerator(awaitable) else awaitable.__await__()
        resume = partial(steps.send, None)
        while True:
            try:
                waiting_for = self.call_sync(name, resume)
            except StopIteration as finished:
                result: T = finished.value
                return result
            try:
                resume = partial(steps.send, (yield waiting_for))
            except BaseException as error:
                resume = partial(_throw, steps, [error])

    @asynccontextmanager
    async def around(self, name: str, function: Callable[..., Any], /, **arguments: Any) -> AsyncIterator[Any]:
        """Makes a context manager of a hook that yields once. What follows its yield runs even after an error."""
        made = await self.call(name, function, **arguments)
        if not isinstance(made, types.AsyncGeneratorType | types.GeneratorType):
            yield made
            return
        advance = partial(anext if isinstance(made, types.AsyncGeneratorType) else next, made, _NOT_YIELDED)
        value = await self.call(name, advance)
        if value is _NOT_YIELDED:
            raise RuntimeError(f"{name} must yield once, but ended without yielding")
        try:
            yield value
        finally:
            if await self.call(name, advance) is not _NOT_YIELDED:
                raise RuntimeError(f"{name} must yield once, but yielded again")

    def _switch_to(self, name: str | None) -> None:
        overran = self._watchdog.disarm()
        self._watching = name
        if overran:
            raise Overrun
        if self._watch:
            self._watch(name, self._seconds)
        if name:
            self._watchdog.arm(self._seconds)

    def _missed(self, name: str) -> HookTimeout:
        return HookTimeout(name, self._seconds, self._flag)


def _throw(steps: Any, errors: list[BaseException]) -> Any:
    """Throws an error into `steps`, and lets go of it. A frame of its own traceback that held it would be a cycle."""
    return steps.throw(errors.pop())


@contextmanager
def as_usage_error(context: str) -> Iterator[None]:
    """Reports a crash in the user's code by its message and line."""
    try:
        yield
    except HookTimeout as error:
        raise UsageError(f"{context}: {error}") from None
    except TreadleError:
        raise
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{frame.filename}, line {frame.lineno}"
        raise UsageError(f"{context}: {type(error).__name__}: {error} ({where})") from error


class Overrun(BaseException):
    """Interrupts code that missed its deadline. Not an `Exception`, so that a retry loop does not swallow it."""


class Watchdog:
    """Interrupts the thread that entered it, if the code between `arm` and `disarm` runs past its deadline.

    A signal also ends sleeps and regular expressions. Off the main thread, only Python code and SQLite can be ended.
    """

    def __init__(self) -> None:
        self._due: float | None = None
        self._ctrl_c: _CtrlC | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._poll, name="treadle-watchdog", daemon=True)

    def __enter__(self) -> Self:
        self._watched = threading.get_ident()
        if threading.current_thread() is threading.main_thread():
            signal.signal(_SIGNAL, _interrupt_if_due)
            signal.signal(signal.SIGVTALRM, _interrupt_if_due)
            if not any(other._ctrl_c for other in _on_main_thread):
                self._ctrl_c = _CtrlC()
            _on_main_thread.add(self)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped.set()
        self._thread.join()
        _on_main_thread.discard(self)
        if self._ctrl_c:
            self._ctrl_c.close()

    def arm(self, seconds: float) -> None:
        self._due = time.monotonic() + seconds
        # A regular expression keeps the interpreter's lock from the polling thread, but not from the kernel's timer.
        self._set_cpu_timer(seconds)

    def disarm(self) -> bool:
        """Clears the deadline, and returns True if it was missed, even if a bare `except` swallowed the interrupt."""
        due, self._due = self._due, None
        if due is None:
            return False
        self._set_cpu_timer(0)
        return time.monotonic() > due

    def _interruption(self) -> type[BaseException] | None:
        """Returns the exception to raise in the watched code now, if any."""
        if (due := self._due) is None:
            return None
        if self._ctrl_c and self._ctrl_c.is_ignored:
            return KeyboardInterrupt
        return Overrun if time.monotonic() > due else None

    def _set_cpu_timer(self, seconds: float) -> None:
        if self in _on_main_thread:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds and _TICK_SECONDS)

    def _poll(self) -> None:
        ticks_overdue = 0
        while not self._stopped.wait(_TICK_SECONDS):
            if self._ctrl_c:
                self._ctrl_c.listen()
            if not self._interruption():
                ticks_overdue = 0
                continue
            if self in _on_main_thread:
                signal.pthread_kill(self._watched, _SIGNAL)
            else:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._watched), ctypes.py_object(Overrun))
            ticks_overdue += 1
            if ticks_overdue % _TICKS_BETWEEN_QUERY_INTERRUPTS == 0:
                _interrupt_queries()


class _CtrlC:
    """Detects a Ctrl-C that the event loop cannot handle because a hook is blocking it.

    While the main thread is in C code, a signal's only trace is a byte on the wake-up descriptor. There is one such
    descriptor, so this takes it over and passes the bytes on.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._pressed: float | None = None
        self._reading, self._writing = os.pipe()
        os.set_blocking(self._reading, False)
        os.set_blocking(self._writing, False)
        self._previous = signal.set_wakeup_fd(self._writing, warn_on_full_buffer=False)

    @property
    def is_ignored(self) -> bool:
        pressed = self._pressed
        return pressed is not None and time.monotonic() - pressed > _CTRL_C_PATIENCE_SECONDS

    def listen(self) -> None:
        with suppress(OSError, RuntimeError):  # Nothing came, or the loop has closed.
            signals = os.read(self._reading, 4096)
            if signal.SIGINT in signals:
                self._pressed = time.monotonic()
                self._loop.call_soon_threadsafe(self.forget)
            if self._previous != -1:
                os.write(self._previous, signals)

    def forget(self) -> None:
        self._pressed = None

    def close(self) -> None:
        if (current := signal.set_wakeup_fd(-1)) == self._writing:
            current = self._previous
        with suppress(OSError, ValueError):  # Its owner has closed it since.
            signal.set_wakeup_fd(current)
        self.listen()
        os.close(self._reading)
        os.close(self._writing)


def _interrupt_if_due(_: int, frame: FrameType | None) -> None:
    if frame and frame.f_globals.get("__name__") == __name__:
        return  # A late signal must not interrupt this module, which learns of an overrun from `disarm`.
    for watchdog in _on_main_thread:
        if interruption := watchdog._interruption():
            if watchdog._ctrl_c and interruption is KeyboardInterrupt:
                watchdog._ctrl_c.forget()  # So that clean-up hooks can run.
            raise interruption


def _interrupt_queries() -> None:
    """Ends every running SQLite query. SQLite ignores signals, and does not say which connection a thread is in."""
    if sqlite3 := sys.modules.get("sqlite3"):
        gc.unfreeze()  # Frozen objects are not listed, and a connection from `lifespan` is one.
        for each in gc.get_objects():
            if issubclass(type(each), sqlite3.Connection):
                with suppress(sqlite3.ProgrammingError):  # It is closed.
                    each.interrupt()
