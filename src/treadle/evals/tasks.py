"""An environment's tasks, to look at without playing them."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from treadle.core.errors import UsageError
from treadle.envs.config import TASKSETS, EnvConfig
from treadle.envs.deadlines import Deadlines
from treadle.envs.hooks import named_hook
from treadle.envs.tasks import TaskSource
from treadle.envs.watchdog import Watchdog


@asynccontextmanager
async def loaded_tasks(env: EnvConfig) -> AsyncIterator[TaskSource]:
    async with AsyncExitStack() as stack:
        watchdog = Watchdog()
        watchdog.start()
        stack.callback(watchdog.stop)
        startup = Deadlines(watchdog, env.timeout.startup, "--env.timeout.startup")
        try:
            taskset = startup.call_sync("__init__", partial(TASKSETS.load(env.taskset.id), env.taskset))
            if lifespan := named_hook(taskset, "lifespan"):
                await stack.enter_async_context(startup.around(lifespan.name, lifespan.function))
            yield startup.call_sync("load", partial(TaskSource, taskset, env.max_loaded_tasks))
        except UsageError:
            raise
        except Exception as error:
            raise UsageError(f"cannot load the tasks of {env.taskset.id}: {type(error).__name__}: {error}") from error
