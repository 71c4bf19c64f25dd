"""The default harness, `chat`, which is also called `null`."""

from typing import TYPE_CHECKING

from treadle.envs.harnesses.base import Harness

if TYPE_CHECKING:
    from treadle.envs.conversation import Conversation


class ChatHarness(Harness):
    """Runs the tools that the model calls, in order, until it replies without calling one."""

    async def answer(self, conversation: "Conversation") -> None:
        while (reply := await conversation.sample()) and reply.get("tool_calls"):
            for call in reply["tool_calls"]:
                conversation.messages.append(await conversation.call_tool(call))
