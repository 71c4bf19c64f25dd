"""The env: which agents play a task, and in what order."""

from typing import TYPE_CHECKING, Any, ClassVar

from treadle.core.task import Task
from treadle.envs.config import EnvConfig
from treadle.envs.taskset import Taskset

if TYPE_CHECKING:
    from treadle.envs.agents import Agents


class Env:
    """Each `AgentConfig` field of `Config` is an agent. Each worker makes one instance.

    It may have `@reward`, `@metric`, `@stop` and `@tool` methods, which join the taskset's.
    """

    Config: ClassVar[Any] = EnvConfig
    taskset: Taskset
    """Set before the first episode."""

    def __init__(self, config: EnvConfig) -> None:
        self.config: Any = config

    @property
    def agent_names(self) -> list[str]:
        """The names that its traces carry."""
        return list(self.config.agents)

    async def run(self, task: Task, agents: "Agents") -> None:
        """Plays one episode. Every run of an agent becomes one of its traces, so there is nothing to return."""
        raise NotImplementedError
