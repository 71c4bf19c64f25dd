"""The runtime that hooks and harnesses are handed: a wrapper around the one that the config names."""

import asyncio
import errno
import os
import tempfile
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from treadle.envs.runtimes.base import (
    ENDING_ALL,
    Completed,
    Runtime,
    RuntimeDamaged,
    RuntimeFailure,
    path_parts,
    run_options,
)
from treadle.envs.runtimes.config import LIMITS, RUNTIMES, ConfinedConfig, RuntimeConfig
from treadle.envs.runtimes.exec_runtime import ExecRuntime
from treadle.envs.runtimes.pacing import wait_for_turn
from treadle.envs.runtimes.processes import KILLED
from treadle.envs.runtimes.proxy import HostProxy, proxy_variables
from treadle.envs.runtimes.shell import Shell
from treadle.system.config import ConfigError, to_table, validate
from treadle.system.errors import UsageError
from treadle.system.stopwatch import queueing

SHORTAGES = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN, errno.ENOSPC, errno.EDQUOT)
_FILE_ERRORS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
_FILE_ERRNOS = (None, errno.ELOOP, errno.ENAMETOOLONG, errno.ENXIO, errno.EINVAL, errno.EFBIG, errno.EILSEQ)


class LazyRuntime(Runtime):
    """Starts the real runtime at its first use, so a run that uses none starts none and needs none installed.

    Whatever the real runtime raises becomes a `RuntimeFailure`, unless the agent's command, path or files explain it.
    """

    def __init__(
        self,
        config: RuntimeConfig,
        overrides: Mapping[str, Any] | None = None,
        prepare: Callable[[RuntimeConfig], Awaitable[Mapping[str, Any]]] | None = None,
        has_model_replied: Callable[[], bool] = lambda: False,
    ) -> None:
        super().__init__(config)
        self._has_model_replied = has_model_replied
        self.agent_config = config
        """The settings as they were before the task's went over them."""
        self.variables: dict[str, str] = {}
        """Environment variables for every later command."""
        self._overrides, self._prepare = overrides, prepare
        self._runtime: Runtime | None = None
        self._starting: asyncio.Task[Runtime] | None = None
        self._commands: set[asyncio.Task[Completed]] = set()
        self._is_stopped = False
        self._proxy: HostProxy | None = None
        self._proxy_variables: dict[str, str] = {}
        self.failure: RuntimeFailure | None = None
        """The real runtime's first failure."""

    @cached_property
    def shell(self) -> Shell:
        """The shell of the `bash` harness, which starts at its first command."""
        return Shell(weakref.proxy(self))  # A cycle would keep the trace in memory.

    @property
    def is_damaged(self) -> bool:
        """Whether the model's commands have left the runtime unable to start any more."""
        return bool(self._runtime and self._runtime.damage)

    async def start(self) -> None:
        """Starts the real runtime, unless it has been started already."""
        await self._started()

    async def run(
        self,
        command: list[str],
        *,
        stdin: str | bytes | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        cwd: str | None = None,
        user: str | None = None,
    ) -> Completed:
        if isinstance(command, str) or not command:
            raise RuntimeFailure(f'run() takes a list, such as ["sh", "-c", "ls | wc -l"]; got {command!r}')
        _check_words(*command, *(env or {}), *(env or {}).values(), cwd or "", user or "")
        runtime = await self._started()
        with self._failing("run"):
            options = run_options(runtime, cwd=cwd, user=user)
        env = {**self._proxy_variables, **self.variables, **(env or {})} or None
        running = asyncio.create_task(runtime.run(command, stdin=stdin, env=env, timeout=timeout, **options))
        self._commands.add(running)
        running.add_done_callback(self._commands.discard)
        with self._failing("run", unless=_is_command_too_long):
            try:
                return await running
            except asyncio.CancelledError:
                if self._is_stopped or _is_caller_cancelled():
                    raise
                return Completed(KILLED, "", "[killed: the runtime's processes were ended]\n")

    async def put(self, path: str, data: str | bytes) -> None:
        _check_words(*path_parts(path))
        with self._failing("put", unless=_is_about_a_file):
            await (await self._started()).put(path, data)

    async def get(self, path: str) -> bytes:
        _check_words(*path_parts(path))
        with self._failing("get", unless=_is_about_a_file):
            return await (await self._started()).get(path)

    async def put_folder(self, path: str, source: str | Path, *, merge: bool = False, user: str | None = None) -> None:
        _check_words(*path_parts(path, may_be_work_folder=True))
        with self._failing("put_folder", unless=_is_about_a_file):
            if not Path(source).is_dir():  # Not an OSError, which a reward would take for the agent's doing.
                raise RuntimeFailure(f"put_folder() copies a folder of the worker's, and {source} is none")
            await (await self._started()).put_folder(path, source, merge=merge, user=user)

    async def get_folder(self, path: str, target: str | Path, *, user: str | None = None) -> list[str]:
        _check_words(*path_parts(path, may_be_work_folder=True))
        with self._failing("get_folder", unless=_is_about_a_file):
            return await (await self._started()).get_folder(path, target, user=user)

    async def end_processes(self) -> None:
        if self._starting is None:
            return
        runtime = await self._started()
        with self._failing("end_processes"):
            await _cancel_all(self._commands)
            await runtime.end_processes()
            await self._expose_proxy(runtime)

    async def end_turns(self) -> None:
        """Ends the agent's shell before scoring, in a runtime where nothing else outlives its command."""
        if self._runtime and not self._runtime.keeps_processes:
            await self.shell.close()

    @asynccontextmanager
    async def fresh(
        self, files: Iterable[str] = (), folders: Iterable[str] = (), **settings: Any
    ) -> AsyncIterator[Runtime]:
        with self._failing("fresh"):
            if isinstance(files, str) or isinstance(folders, str):
                raise RuntimeFailure('fresh() takes lists of paths, such as files=["main.py"]')
            other = LazyRuntime(_overridden(self.config, self._overrides), settings, None, self._has_model_replied)
        try:
            await other.start()
            for path in folders:
                await self._carry_folder(path, other)
            for path in files:
                try:
                    data = await self.get(path)
                except OSError:
                    continue
                await other.put(path, data)
            yield other
        finally:
            try:
                await other.stop()
            finally:
                self.failure = self.failure or other.failure

    async def expose(self, socket_path: Path) -> str:
        with self._failing("expose"):
            return await (await self._started()).expose(socket_path)

    async def is_cut_off(self, socket_path: Path) -> bool:
        with self._failing("is_cut_off"):
            return await (await self._started()).is_cut_off(socket_path)

    def require_started(self) -> None:
        """Raises if a tool's time ran out while it waited for the runtime to start, which is no fault of the agent."""
        if self._starting and not self._starting.done():
            with self._failing("start"):
                raise RuntimeFailure(f"the runtime {self.config.type} did not start in time (--env.timeout.hook)")

    async def stop(self) -> None:
        self._is_stopped = True
        if self._starting is None:
            return
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._stop_proxy)
            stack.push_async_callback(self._stop_runtime)
            await _cancel_all([self._starting, *self._commands])
            await self.shell.close()

    async def _stop_runtime(self) -> None:
        runtime, self._runtime = self._runtime, None
        if runtime:
            with self._failing("stop"):
                await runtime.stop()

    async def _stop_proxy(self) -> None:
        proxy, self._proxy = self._proxy, None
        if proxy:
            await proxy.stop(self.config.manage_timeout)

    async def _carry_folder(self, path: str, other: Runtime) -> None:
        with tempfile.TemporaryDirectory(prefix="treadle-carried-") as folder:
            try:
                await self.get_folder(path, folder)
            except OSError:
                return
            await other.put_folder(path, folder)

    async def _started(self) -> Runtime:
        if self._is_stopped:
            raise RuntimeFailure("this runtime has stopped, because its agent run is over")
        self._starting = self._starting or asyncio.create_task(self._start())
        with queueing(), self._failing("start"):
            return await asyncio.shield(self._starting)

    async def _start(self) -> Runtime:
        config = self.config = _overridden(self.config, self._overrides)
        if self._prepare:
            config = self.config = _overridden(config, await self._prepare(config))
            self._overrides = None
        if config.max_starts_per_second:
            await wait_for_turn(config.type, config.max_starts_per_second)
        runtime: Runtime = RUNTIMES.load(config.type)(config)
        self._runtime = runtime
        if isinstance(runtime, ExecRuntime):
            runtime.has_model_replied = self._has_model_replied
        await runtime.start()
        # To the runtime itself, a list of hosts is no network.
        if isinstance(config, ConfinedConfig) and isinstance(config.network, list) and config.network:
            self._proxy = HostProxy(config.network)
            await self._proxy.start()
            await self._expose_proxy(runtime)
        return runtime

    async def _expose_proxy(self, runtime: Runtime) -> None:
        if self._proxy:
            self._proxy_variables = proxy_variables(await runtime.expose(self._proxy.socket_path))

    @contextmanager
    def _failing(self, method: str, unless: Callable[[Exception], bool] = lambda _: False) -> Iterator[None]:
        """Turns an exception into a `RuntimeFailure`, which fails the episode, unless the agent caused it."""
        try:
            yield
        except RuntimeDamaged:
            raise
        except RuntimeFailure as error:
            self.failure = self.failure or error
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.errno in SHORTAGES:
                failure = RuntimeFailure(f"the worker is short of open files, processes, memory or disk: {error}")
            elif unless(error):
                raise
            else:
                failure = RuntimeFailure(
                    f"the runtime {self.config.type} failed in {method}(): {type(error).__name__}: {error}"
                )
            self.failure = self.failure or failure
            raise failure from error


def _is_caller_cancelled() -> bool:
    caller = asyncio.current_task()  # In the frame that raises, this would be a cycle that keeps the trace in memory.
    return bool(caller and caller.cancelling())


async def _cancel_all(tasks: Iterable[asyncio.Task[Any]]) -> None:
    if unfinished := [task for task in tasks if task.cancel(ENDING_ALL)]:
        await asyncio.wait(unfinished)


def _check_words(*words: str) -> None:
    """Raises `ValueError` for text that no system call takes, so that an agent cannot fail its episode with it."""
    if any(b"\0" in os.fsencode(word) for word in words):
        raise ValueError("a command or a path cannot hold a null byte")


def _is_command_too_long(error: Exception) -> bool:
    return isinstance(error, OSError) and error.errno == errno.E2BIG


def _is_about_a_file(error: Exception) -> bool:
    """Returns True for an error about a path. Network errors are `OSError`s too, with other subclasses or numbers."""
    return isinstance(error, _FILE_ERRORS) or (type(error) is OSError and error.errno in _FILE_ERRNOS)


def _overridden(config: RuntimeConfig, overrides: Mapping[str, Any] | None) -> RuntimeConfig:
    """Lays a task's runtime settings over the agent's. With another `type`, only settings of both types are kept."""
    if not overrides:
        return config
    try:
        kind = overrides.get("type", config.type)
        config_class: type[RuntimeConfig] = RUNTIMES.load(kind).Config
        fields = type(config).model_fields
        chosen = [key for key in LIMITS if key in fields and getattr(config, key) not in (fields[key].default, None)]
        if lost := [key for key in chosen if key not in config_class.model_fields]:
            raise RuntimeFailure(f"the task's runtime, {kind}, cannot enforce the agent's {', '.join(lost)}")
        shared = {key: value for key, value in to_table(config).items() if key in config_class.model_fields}
        if "max_disk_mb" in shared and config.model_dump()["max_disk_mb"] == fields["max_disk_mb"].default:
            del shared["max_disk_mb"]  # Each type has a default of its own.
        return validate(config_class, {**shared, **overrides})
    except ConfigError as error:
        problems = "; ".join(f"{'.'.join(map(str, location))}: {problem}" for location, problem in error.problems)
        raise RuntimeFailure(f"the task's runtime settings are wrong. {problems}") from None
    except UsageError as error:
        raise RuntimeFailure(f"the task's runtime settings are wrong: {error}") from None
