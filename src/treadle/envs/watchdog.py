"""Ends synchronous code that runs past its deadline, from inside the same process."""

import ctypes
import signal
import threading
import time
from typing import Self

# SIGALRM belongs to hooks such as maths checkers. This one is rarely used, and harmless if it strays.
_SIGNAL = signal.SIGURG
_TICK_SECONDS = 0.05
_on_main_thread: set["Watchdog"] = set()


class Overrun(BaseException):
    """Raised inside the watched code. Not an `Exception`, so that a retry loop there does not swallow it."""


class Watchdog:
    """`with watchdog(name, seconds)` watches one stretch, on the thread that called `start`. Stretches do not nest.

    A signal also ends sleeps and regular expressions. Off the main thread, only Python code can be ended.
    """

    def __init__(self) -> None:
        self._due: float | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._patrol, name="treadle-watchdog", daemon=True)

    def start(self) -> None:
        self._watched = threading.get_ident()
        if threading.current_thread() is threading.main_thread():
            signal.signal(_SIGNAL, _interrupt_if_due)
            signal.signal(signal.SIGVTALRM, _interrupt_if_due)
            _on_main_thread.add(self)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        _on_main_thread.discard(self)

    def __call__(self, name: str, seconds: float) -> Self:
        self._due = time.monotonic() + seconds
        # A regular expression keeps the interpreter's lock from the patrolling thread, but not from the kernel's timer.
        self._set_cpu_timer(seconds)
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        was_due, self._due = self.is_due, None
        self._set_cpu_timer(0)
        if was_due:  # Even if a bare `except` swallowed the interrupt and returned a score.
            raise Overrun

    @property
    def is_due(self) -> bool:
        due = self._due
        return due is not None and time.monotonic() > due

    def _set_cpu_timer(self, seconds: float) -> None:
        if self in _on_main_thread:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds, seconds and _TICK_SECONDS)

    def _patrol(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            if self.is_due and self in _on_main_thread:
                signal.pthread_kill(self._watched, _SIGNAL)
            elif self.is_due:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(self._watched), ctypes.py_object(Overrun))


def _interrupt_if_due(*_: object) -> None:
    if any(watchdog.is_due for watchdog in _on_main_thread):
        raise Overrun
