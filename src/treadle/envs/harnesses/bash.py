"""A shell agent: the chat harness, with one more tool."""

from treadle.envs.harnesses.chat import ChatHarness
from treadle.envs.hooks import tool
from treadle.envs.runtimes.base import Runtime


class BashHarness(ChatHarness):
    @tool
    async def bash(self, command: str, runtime: Runtime) -> str:
        """Run a command in a new shell in the work folder.

        Files last from one call to the next. Variables and cd do not, and background processes may not.
        """
        done = await runtime.run(["bash", "-c", command])
        ending = f"[exit status {done.status}]" if done.status else ""
        parts = [done.stdout, done.stderr, "[timed out]" if done.timed_out else ending]
        return "\n".join(part.rstrip("\n") for part in parts if part) or "[no output]"
