"""The runtime that hooks and harnesses are handed."""

import asyncio
import errno
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from treadle.core.config import ConfigError, to_table, validate
from treadle.core.errors import UsageError
from treadle.envs.runtimes.base import Completed, Runtime, RuntimeFailure
from treadle.envs.runtimes.config import RUNTIMES, RuntimeConfig

_SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT)


class OnDemand(Runtime):
    """Starts the real runtime at its first use, so a run that uses none starts none and needs none installed."""

    def __init__(self, config: RuntimeConfig, overrides: Mapping[str, Any] | None = None) -> None:
        super().__init__(config)
        self._overrides = overrides
        self._runtime: Runtime | None = None
        self._starting: asyncio.Task[Runtime] | None = None
        self._commands: set[asyncio.Task[Completed]] = set()
        self._is_stopped = False

    async def start(self) -> None:
        """Safe to repeat."""
        await self._started()

    async def run(
        self,
        command: list[str],
        *,
        stdin: str | bytes | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> Completed:
        if isinstance(command, str) or not command:
            raise RuntimeFailure(f'run() takes a list, such as ["sh", "-c", "ls | wc -l"]; got {command!r}')
        runtime = await self._started()
        running = asyncio.create_task(runtime.run(command, stdin=stdin, env=env, timeout=timeout))
        self._commands.add(running)
        running.add_done_callback(self._commands.discard)
        with _failing_on_shortage():
            return await running

    async def put(self, path: str, data: str | bytes) -> None:
        with _failing_on_shortage():
            await (await self._started()).put(path, data)

    async def get(self, path: str) -> bytes:
        with _failing_on_shortage():
            return await (await self._started()).get(path)

    async def expose(self, socket_path: Path) -> str:
        return await (await self._started()).expose(socket_path)

    async def stop(self) -> None:
        self._is_stopped = True
        try:
            if unfinished := [task for task in (self._starting, *self._commands) if task and task.cancel()]:
                await asyncio.wait(unfinished)
        finally:
            runtime, self._runtime = self._runtime, None
            if runtime:
                await runtime.stop()

    async def _started(self) -> Runtime:
        if self._is_stopped:
            raise RuntimeFailure("this runtime has stopped, because its agent run is over")
        self._starting = self._starting or asyncio.create_task(self._start())
        return await asyncio.shield(self._starting)

    async def _start(self) -> Runtime:
        config = _overridden(self.config, self._overrides) if self._overrides else self.config
        try:
            runtime: Runtime = RUNTIMES.load(config.type)(config)
            self._runtime = runtime
            await runtime.start()
        except RuntimeFailure:
            raise
        except Exception as error:
            raise RuntimeFailure(f"cannot start the runtime {config.type}: {type(error).__name__}: {error}") from error
        return runtime


@contextmanager
def _failing_on_shortage() -> Iterator[None]:
    """Tools and rewards take an `OSError` for the agent's doing, and go on to score it."""
    try:
        yield
    except OSError as error:
        if error.errno in _SHORTAGES:
            raise RuntimeFailure(f"the worker is short of open files, processes, memory or disk: {error}") from error
        raise


def _overridden(config: RuntimeConfig, overrides: Mapping[str, Any]) -> RuntimeConfig:
    """A task that names another type keeps those of the agent's settings that the two types share."""
    try:
        config_class: type[RuntimeConfig] = RUNTIMES.load(overrides.get("type", config.type)).Config
        shared = {key: value for key, value in to_table(config).items() if key in config_class.model_fields}
        return validate(config_class, {**shared, **overrides})
    except ConfigError as error:
        problems = "; ".join(f"{'.'.join(map(str, location))}: {problem}" for location, problem in error.problems)
        raise RuntimeFailure(f"the task's runtime settings are wrong. {problems}") from None
    except UsageError as error:
        raise RuntimeFailure(f"the task's runtime settings are wrong: {error}") from None
