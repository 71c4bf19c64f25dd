"""A worker process: it loads one environment and runs the jobs that its server sends."""

import asyncio
import atexit
import faulthandler
import logging
import os
import socket
import sys
import threading
from contextlib import AsyncExitStack, suppress
from contextvars import ContextVar
from functools import partial

from treadle.core.codec import to_wire
from treadle.core.episode import Episode, PackedEpisode
from treadle.core.replies import encodable
from treadle.core.trace import Failure
from treadle.envs.config import type_env
from treadle.envs.error_rewards import score_error
from treadle.envs.execution.deadlines import HookTimeout, forget_cancellation
from treadle.envs.execution.function_models import import_function
from treadle.envs.execution.runner import EnvRunner
from treadle.envs.hosting.pipe import Cancel, Done, LoadEnv, LoadFailed, Log, Pipe, Ready, Start
from treadle.serve.wire import as_failure
from treadle.system.errors import TreadleError
from treadle.system.liveness import NO_JOB, SharedActivity
from treadle.system.processes import collect_garbage_less_often, run_async, setup_logging
from treadle.system.secrets import RedactingFormatter

logger = logging.getLogger("treadle.envs.hosting.worker")

_current_job = ContextVar("current_job", default=NO_JOB)


class Worker:
    """Runs the jobs that arrive on `pipe`, and answers each with its episodes."""

    def __init__(self, pipe: Pipe, activity: SharedActivity, load: LoadEnv) -> None:
        self._pipe = pipe
        self._activity = activity
        self._load = load
        self._jobs: dict[int, asyncio.Task[list[Episode]]] = {}
        self._error_rewards: dict[str, float] = {}
        self._is_stopping = False

    async def serve(self) -> None:
        """Loads the environment, and runs jobs until the server closes the pipe."""
        async with AsyncExitStack() as stack:
            try:
                config = type_env(self._load.env)
                functions = {name: import_function(name) for name in self._load.functions}
                runner = await stack.enter_async_context(EnvRunner(config, functions=functions, watch=self._show_hook))
                if self._load.hashes_tasks:
                    runner.hash_tasks()
            except Exception as error:
                self._pipe.send(LoadFailed(_explain(error)))
                await anext(self._pipe.messages(), None)
                return
            self._error_rewards = config.error_rewards
            stack.push_async_callback(self._cancel_jobs)
            collect_garbage_less_often()
            self._beat()
            retries = config.retries.max_retries if config.retries.covers(HookTimeout.__name__) else 0
            is_scored = HookTimeout.__name__ in config.error_rewards
            self._pipe.send(Ready(runner.info, 0 if is_scored else retries, config.error_rewards))
            async for message in self._pipe.messages():
                if isinstance(message, Start):
                    self._start(runner, message)
                elif isinstance(message, Cancel) and message.job in self._jobs:
                    self._jobs[message.job].cancel()

    def _start(self, runner: EnvRunner, start: Start) -> None:
        # The job's task, and every task that it makes, inherits this.
        _current_job.set(start.job)
        task = self._jobs[start.job] = asyncio.create_task(runner.run(start.request))
        task.add_done_callback(partial(self._report, start))

    def _report(self, start: Start, task: asyncio.Task[list[Episode]]) -> None:
        del self._jobs[job := start.job]
        if self._is_stopping:
            return  # The server reruns the jobs that a worker leaves unanswered.
        if task.cancelled():
            forget_cancellation(task)
            self._pipe.send(Done(job, error=Failure("RunError", "the episode was cancelled in its worker")))
        elif error := task.exception():
            self._pipe.send(Done(job, error=_explain(error)))
        else:
            episodes = task.result()
            for episode in episodes:
                episode.retries += start.retries
            data = self._encode(episodes, packed=start.request.packed)
            self._pipe.send(Done(job, data, [e.task_hash for e in episodes if e.task_hash]))

    def _encode(self, episodes: list[Episode], *, packed: bool) -> bytes:
        """Encodes a job's episodes. If they cannot be encoded or are too large, failed ones take their place."""
        try:
            data = to_wire(list(map(PackedEpisode.of, episodes)) if packed else episodes)
        except Exception as error:
            failure = Failure.of(error)
        else:
            megabytes, limit = len(data) / 1e6, self._load.max_result_mb
            if megabytes <= limit:
                return data
            failure = Failure("ResultTooLarge", f"it takes {megabytes:.3g} MB, and serve.max_result_mb is {limit:g}")
        failed = [
            Episode(env=e.env, task_idx=e.task_idx, task_hash=e.task_hash, slot=e.slot, error=failure) for e in episodes
        ]
        for episode in failed:
            score_error(episode, self._error_rewards)
        return to_wire(failed)

    async def _cancel_jobs(self) -> None:
        self._is_stopping = True
        for task in self._jobs.values():
            task.cancel()
        await asyncio.gather(*self._jobs.values(), return_exceptions=True)

    def _show_hook(self, hook: str | None, seconds: float) -> None:
        """Shows the server which hook runs, if any, and for how long it may."""
        if hook:
            self._activity.begin(seconds, _current_job.get(), hook)
        else:
            self._activity.begin(self._load.stall_timeout)

    def _beat(self) -> None:
        """Shows the server that the event loop turns, now and at intervals."""
        self._activity.begin(self._load.stall_timeout)
        asyncio.get_running_loop().call_later(min(1.0, self._load.stall_timeout / 4), self._beat)


class _ForwardLog(logging.Handler):
    """Sends log records to the server, from any thread."""

    def __init__(self, pipe: Pipe) -> None:
        super().__init__()
        self._pipe, self._loop = pipe, asyncio.get_running_loop()
        self.setFormatter(RedactingFormatter())

    def emit(self, record: logging.LogRecord) -> None:
        message = Log(record.name, record.levelno, encodable(self.format(record)))
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._pipe.send, message)


def _explain(error: BaseException) -> Failure:
    """Returns an error as data for the server, and logs the traceback of one that is not Treadle's own."""
    if not isinstance(error, TreadleError):
        logger.error("The environment raised an exception", exc_info=error)
    return as_failure(error)


def _abandon_threads_after(seconds: float) -> None:
    """Ends the process if threads still run after `seconds`. One that an overdue hook left behind may never end."""
    timer = threading.Timer(seconds, os._exit, [0])
    timer.daemon = True
    timer.start()
    atexit.register(timer.cancel)  # Exit handlers run once the threads have ended, and may take their time.


async def _main(pipe_fd: int, activity_fd: int) -> None:
    for fd in (pipe_fd, activity_fd):
        os.set_inheritable(fd, False)
    pipe = await Pipe.open(socket.socket(fileno=pipe_fd))
    load = await anext(pipe.messages(), None)
    if isinstance(load, LoadEnv):
        sys.path[:] = load.import_path
        if load.forwards_log:
            logging.getLogger("treadle").addHandler(_ForwardLog(pipe))
            logging.getLogger("treadle").setLevel(logging.DEBUG if load.verbose else logging.INFO)
        else:
            setup_logging(load.verbose)
        await Worker(pipe, SharedActivity(activity_fd), load).serve()
        _abandon_threads_after(load.stop_timeout)


if __name__ == "__main__":
    faulthandler.enable()
    run_async(_main(*map(int, sys.argv[1:])))
