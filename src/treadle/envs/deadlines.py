"""Calls users' code, sync or async, under a deadline."""

import asyncio
import inspect
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from treadle.core.errors import TreadleError
from treadle.envs.watchdog import Overrun

T = TypeVar("T")
Watch = Callable[[str, float], AbstractContextManager[Any]]
"""Entered around each synchronous stretch of users' code, with its name and its seconds. Never nested."""

_NOT_YIELDED = object()


class HookTimeout(TreadleError):
    """A hook missed its deadline."""


class Deadlines:
    """Gives each call `seconds`, which the user sets with `flag`."""

    def __init__(self, watch: Watch, seconds: float, flag: str) -> None:
        self._watch, self._seconds, self._flag = watch, seconds, flag
        self._watching: tuple[str, AbstractContextManager[Any]] | None = None
        self._stalled = 0.0

    async def call(self, name: str, function: Callable[..., Any], /, **arguments: Any) -> Any:
        result = self.call_sync(name, partial(function, **arguments))
        if inspect.isawaitable(result):
            return await self.within(self._seconds, self.watched(name, result), partial(self._missed, name))
        return result

    def call_sync(self, name: str, call: Callable[[], T]) -> T:
        outer = self._watching and self._watching[0]
        try:
            try:
                self._switch_to(name)
                return call()
            finally:
                self._switch_to(outer)
        except Overrun:
            self._switch_to(outer)  # The interrupt may have landed in the switch above.
            self._stalled += self._seconds
            raise self._missed(name) from None
        except SystemExit as error:
            raise RuntimeError(f"{name} called exit({error.code!r})") from error

    @types.coroutine
    def watched(self, name: str, awaitable: Awaitable[T]) -> Generator[Any, Any, T]:
        """Awaits with each step watched, since async code can spin between its awaits too."""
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
                resume = partial(steps.throw, error)

    async def within(self, seconds: float | None, work: Awaitable[T], error: Callable[[], Exception]) -> T:
        """Raises `error()` after `seconds`, not counting time in which another episode's hook held up the loop."""
        if seconds is None:
            return await work
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def expire(stalled_before: float) -> None:
            nonlocal timer
            if self._stalled > stalled_before:
                timer = loop.call_later(self._stalled - stalled_before, expire, self._stalled)
            else:
                timeout.reschedule(loop.time())

        timer = loop.call_later(seconds, expire, self._stalled)
        try:
            async with asyncio.timeout(None) as timeout:
                return await work
        except TimeoutError:
            if timeout.expired():
                raise error() from None
            raise
        finally:
            timer.cancel()

    @asynccontextmanager
    async def around(self, name: str, function: Callable[..., Any], /, **arguments: Any) -> AsyncIterator[Any]:
        """For a hook that yields once. What follows its yield always runs, with no need for a try block there."""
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
        watching, self._watching = self._watching, None
        if watching:
            watching[1].__exit__(None, None, None)
        if name:
            watch = self._watch(name, self._seconds)
            self._watching = name, watch
            watch.__enter__()

    def _missed(self, name: str) -> HookTimeout:
        return HookTimeout(f"{name} did not finish in {self._seconds:g} s ({self._flag})")
