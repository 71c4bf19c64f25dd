"""The interface of every harness."""

from typing import TYPE_CHECKING, Any, ClassVar

from treadle.envs.config import HarnessConfig

if TYPE_CHECKING:
    from treadle.envs.conversation import Conversation


class Harness:
    """Each worker makes one instance for each agent, so what belongs to one run is kept on its conversation."""

    Config: ClassVar[Any] = HarnessConfig
    needs_runtime: ClassVar[bool] = False
    """Whether `answer` runs commands. If so, a runtime that cannot start stops the run before any episode."""

    def __init__(self, config: HarnessConfig) -> None:
        self.config: Any = config

    async def answer(self, conversation: "Conversation") -> None:
        """Goes on until it is the user's turn again. `conversation.sample` applies the limits and records the trace."""
        raise NotImplementedError
