"""Runs episodes. An eval in process and a server's worker both do it through `EnvRunner`."""

import asyncio
import inspect
import logging
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import partial
from typing import Self

from treadle.clients.config import Policy
from treadle.clients.function import ModelFunction
from treadle.clients.pool import ClientPool
from treadle.core.episode import Episode
from treadle.core.model_errors import FatalModelError
from treadle.core.requests import EnvInfo, RunRequest
from treadle.core.task import task_hash
from treadle.core.trace import Failure, Trace
from treadle.envs.agents import Agents
from treadle.envs.config import TASKSETS, EnvConfig, env_class, env_name
from treadle.envs.env import Env
from treadle.envs.error_rewards import is_scorable, score_error
from treadle.envs.execution.agent_models import EnvModels, connect_models
from treadle.envs.execution.agent_run import Attempt
from treadle.envs.execution.deadlines import Deadlines, Watch, Watchdog, as_usage_error, forget_cancellation
from treadle.envs.execution.hook_set import HookSet
from treadle.envs.execution.storable import make_storable, unstorable
from treadle.envs.execution.tasks import open_tasks
from treadle.envs.execution.threads import episode_threads, install_executor
from treadle.envs.hooks import decorated_hooks
from treadle.envs.runtimes.base import RuntimeFailure
from treadle.envs.runtimes.on_demand import LazyRuntime
from treadle.system.config import Table, flag_name, validate
from treadle.system.errors import TreadleError, UsageError, require_extra
from treadle.system.seeds import derive_seed
from treadle.system.stopwatch import Stopwatch, within

logger = logging.getLogger(__name__)

_MAX_CACHED_POLICIES = 32

_Rollout = tuple[Episode, list[Trace]]
"""An episode, and those of its traces that are scored."""


class EpisodeTimeout(TreadleError):
    """An attempt at an episode missed its deadline."""


class EnvRunner:
    """Loads an environment on `async with`, and turns each request into scored episodes.

    `watch` informs a supervisor in another process, which can end a hook that cannot be interrupted.
    """

    info: EnvInfo

    def __init__(
        self, config: EnvConfig, *, functions: Mapping[str, ModelFunction] | None = None, watch: Watch | None = None
    ) -> None:
        self._config = config
        self._pool = ClientPool(functions)
        self._models: list[tuple[Table, EnvModels]] = []
        self._watchdog = Watchdog()
        timeout = config.timeout
        self._startup = Deadlines(self._watchdog, timeout.startup, "--env.timeout.startup")
        # A hook that blocks the loop keeps the episode's own timer from firing, so the shorter deadline is the hook's.
        if timeout.episode is not None and timeout.episode < timeout.hook:
            self._deadlines = Deadlines(self._watchdog, timeout.episode, "--env.timeout.episode", watch)
        else:
            self._deadlines = Deadlines(self._watchdog, timeout.hook, "--env.timeout.hook", watch)

    async def __aenter__(self) -> Self:
        install_executor()
        async with AsyncExitStack() as stack:
            stack.enter_context(self._watchdog)
            await stack.enter_async_context(self._pool)
            with as_usage_error(f"cannot start {env_name(self._config)}"):
                await self._start(stack)
            self._resources = stack.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        with as_usage_error(f"cannot close {self.info.name}"):
            await self._resources.aclose()

    async def run(self, request: RunRequest) -> list[Episode]:
        """Runs one episode for each slot. A failure is recorded on its episode; only `FatalModelError` is raised."""
        models = await self._models_for(request.policy)
        with episode_threads():
            rollouts = await self._roll_out_group(request, models)
            if self._hooks.group_rewards:
                await self._score_group(request.task_idx, rollouts, models)
        for episode, _ in rollouts:
            score_error(episode, self._config.error_rewards)
        return [episode for episode, _ in rollouts]

    def hash_tasks(self) -> None:
        """Fills `info.task_hashes`."""
        seconds = self._config.timeout.startup
        with as_usage_error(f"cannot start {self.info.name}"):
            self.info.task_hashes = self._startup.call_sync("task", partial(self._tasks.hashes, seconds / 2))

    async def _start(self, stack: AsyncExitStack) -> None:
        config, startup = self._config, self._startup
        self._env = startup.call_sync("__init__", partial(build_env, config))
        self._hooks = HookSet(config, self._env.taskset, decorated_hooks(self._env), self._deadlines)
        self._tasks = await open_tasks(self._env.taskset, config, startup, stack)
        for name, server in config.taskset.mcp_servers.items():
            require_extra("mcp", "mcp", "An MCP server")
            from treadle.envs.execution.mcp_tools import mcp_tools

            tools = await stack.enter_async_context(mcp_tools(name, server, config.timeout, self._deadlines))
            self._hooks.add_tools(tools, f"the MCP server {name!r}")
        fingerprint = startup.call_sync("task", self._tasks.fingerprint)
        for agent in self._hooks.runtime_users:
            await startup.call("starting a runtime", self._try_runtime, agent=agent)
        group_scored = bool(self._hooks.group_rewards)
        count, selected, agents = self._tasks.num_offered, self._tasks.selected, self._env.agent_names
        self.info = EnvInfo(env_name(config), count, fingerprint, group_scored, agents, selected=selected)

    async def _try_runtime(self, agent: str) -> None:
        """Starts the agent's runtime once, so that a missing bubblewrap or image is reported before any episode."""
        harness = self._hooks.harnesses[agent]
        config, task = (
            harness.runtime_config(self._config.agents[agent].runtime),
            self._tasks[self._tasks.indices(1)[0]],
        )
        runtime = LazyRuntime(config, task.runtime, partial(self._env.taskset.prepare_runtime, task))
        try:
            await runtime.start()
            await harness.prepare(runtime)
        except RuntimeFailure as error:
            raise UsageError(f"{flag_name(('env', agent, 'runtime'))}: {error}") from None
        finally:
            await runtime.stop()

    async def _models_for(self, policy: Table) -> EnvModels:
        for known, models in self._models:
            if known == policy:
                return models
        try:
            with as_usage_error("cannot set up the models"):
                models = await connect_models(self._config, validate(Policy, policy), self._pool.client)
        except UsageError as error:
            raise FatalModelError(str(error)) from None
        self._models = [(policy, models), *self._models[: _MAX_CACHED_POLICIES - 1]]
        return models

    async def _roll_out_group(self, request: RunRequest, models: EnvModels) -> list[_Rollout]:
        if len(request.slots) == 1:
            return [await self._roll_out(request, request.slots[0], models)]
        running = []
        try:
            async with asyncio.TaskGroup() as group:
                running = [group.create_task(self._roll_out(request, slot, models)) for slot in request.slots]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        finally:
            for task in running:
                forget_cancellation(task)
        return [task.result() for task in running]

    async def _roll_out(self, request: RunRequest, slot: int, models: EnvModels) -> _Rollout:
        """Runs one episode, and again from the start if it fails and `env.retries` allows."""
        policy, retries = self._config.retries, 0
        while True:
            seed = None if request.seed is None else derive_seed(request.seed, slot, request.task_idx, retries)
            attempt = Attempt(self._hooks, models, self._config.max_concurrent_agents, seed)
            episode = Episode(env=self.info.name, task_idx=request.task_idx, slot=slot, retries=retries)
            try:
                await self._attempt(episode, attempt)
                scored = [run.trace for run in attempt.runs if run.scored]
            finally:
                attempt.runs.clear()  # They refer back to it, and the cycle would keep their traces in memory.
            make_storable(episode)
            failure = episode.failure
            may_retry = failure is not None and retries < policy.max_retries and policy.covers(failure.type)
            if not may_retry or is_scorable(episode, self._config.error_rewards):
                return episode, scored
            logger.info("Retrying task %d of %s after %r", episode.task_idx, episode.env, str(failure))
            retries += 1

    async def _attempt(self, episode: Episode, attempt: Attempt) -> None:
        seconds, stopwatch = self._config.timeout.episode, Stopwatch()
        try:
            await within(seconds, self._run_env(episode, attempt), self._timed_out, stopwatch)
            if seconds is not None and stopwatch.seconds > seconds:  # Sync code can end before the timer has a turn.
                raise self._timed_out()
        except FatalModelError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and (task := asyncio.current_task()) and task.cancelling():
                raise
            # A crash that follows a failed run is most likely its consequence, so the run's failure is the cause.
            episode.error = next((run.trace.error for run in attempt.runs if run.trace.error), Failure.of(error))
            logger.debug("Task %d of %s crashed", episode.task_idx, episode.env, exc_info=error)
        finally:
            await attempt.close()
        if attempt.fatal:
            raise attempt.fatal
        _collect(episode, attempt)

    async def _run_env(self, episode: Episode, attempt: Attempt) -> None:
        task = self._deadlines.call_sync("task", partial(self._tasks.__getitem__, episode.task_idx))
        try:
            episode.task_hash = task_hash(task)
        except (TypeError, ValueError) as problem:
            episode.error = unstorable(f"task {episode.task_idx}", problem)
            return
        await self._deadlines.watched("Env.run", self._env.run(task, Agents(attempt)))

    def _timed_out(self) -> EpisodeTimeout:
        return EpisodeTimeout(f"the episode took over {self._config.timeout.episode:g} s (--env.timeout.episode)")

    async def _score_group(self, task_idx: int, rollouts: list[_Rollout], models: EnvModels) -> None:
        task = partial(self._deadlines.call_sync, "task", partial(self._tasks.__getitem__, task_idx))
        await self._hooks.score_groups(rollouts, task, models.judge)
        for episode, _ in rollouts:
            make_storable(episode)


def build_env(config: EnvConfig) -> Env:
    """Returns the env that the config names, with its taskset."""
    env: Env = env_class(config.id, config.taskset.id)(config)
    name = type(env).__name__
    if type(env).run is Env.run or not inspect.iscoroutinefunction(env.run):
        raise UsageError(f"{name} must define `async def run(self, task, agents)`")
    if not config.agents:
        raise UsageError(f"{name} has no agents. Give its Config a field such as `solver: AgentConfig = AgentConfig()`")
    env.taskset = TASKSETS.load(config.taskset.id)(config.taskset)
    return env


def _collect(episode: Episode, attempt: Attempt) -> None:
    for run in attempt.runs:
        if not run.is_finished:
            run.trace.fail(episode.error or Failure("CancelledError", "the env did not let this run finish"))
        episode.traces.append(run.trace)
    if not episode.traces and not episode.error:
        episode.error = Failure("RuntimeError", "Env.run ended without running any agent; is an await missing?")
    if versions := [version for run in attempt.runs for version in run.conversation.versions]:
        episode.policy_versions = min(versions), max(versions)
