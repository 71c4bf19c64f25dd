"""One agent run's messages, as a harness sees them. Every limit is applied here."""

import time
from copy import deepcopy
from typing import Any

from treadle.clients.config import SamplingConfig
from treadle.core.messages import Message
from treadle.core.task import opening_messages
from treadle.core.trace import Trace
from treadle.envs.hooks import Hook
from treadle.envs.rules import Rules
from treadle.envs.seats import Seat
from treadle.envs.tools import Tool, ToolError, run_call

_TRUNCATIONS = ("max_tokens", "max_output_tokens", "max_seconds", "seq_len")


class _OutOfTime(Exception):
    pass


class Conversation:
    def __init__(
        self,
        seat: Seat,
        rules: Rules,
        available: dict[str, Any],
        tools: dict[str, Tool],
        stops: list[Hook],
        seed: int | None,
    ) -> None:
        self.trace: Trace = available["trace"]
        self.messages: list[Message] = opening_messages(self.trace.task)
        """The history for the next reply. A harness may append to it, or replace it to fork the trace."""
        if not isinstance(self.trace.task.prompt, str):
            self.messages = deepcopy(self.messages)  # The trace keeps these dicts, and hooks may edit their task.
        self.available = available
        """What hooks may ask for by name, such as `state` and `runtime`."""
        self.tool_schemas = [tool.schema for tool in tools.values()] or None
        self.versions: list[int] = []
        self._seat, self._rules, self._tools, self._stops, self._seed = seat, rules, tools, stops, seed
        self._seconds_left = seat.config.max_seconds
        if tools:
            self.trace.metrics.update(tool_calls=0.0, tool_errors=0.0)

    async def sample(self) -> Message | None:
        """The model's next reply, appended to `messages`. None once a limit or a stop hook has ended the run."""
        await self._ask_stops()
        if not self.can_go_on():
            return None
        if not self.messages:
            raise ValueError("there is nothing to reply to: the task has no prompt, and no turn was given")
        reply = await self._seat.client.reply(
            self.trace, self.messages, tools=self.tool_schemas, sampling=self._sampling(), seed=self._seed
        )
        if reply is None:
            self.end("seq_len")
            return None
        self.versions += reply.versions or ()
        self.messages.append(reply.node.message)
        if reply.node.finish_reason == "length":
            self.end("max_output_tokens" if self._tokens_left() == 0 else "max_tokens")
        return reply.node.message

    async def call_tool(self, call: dict[str, Any]) -> Message:
        """The message that answers one of a reply's `tool_calls`, even a malformed one."""
        self._count("tool_calls")
        try:
            content = await run_call(self._tools, call, self.available)
        except ToolError as error:
            self._count("tool_errors")
            content = f"Error: {error}"
        # A tool that echoes an escape such as \ud800 would otherwise hand back text that cannot be sent.
        return {
            "role": "tool",
            "tool_call_id": call["id"],
            "content": content.encode(errors="backslashreplace").decode(),
        }

    async def answer(self) -> None:
        """Has the harness answer the messages so far."""
        began, deadlines = time.monotonic(), self._rules.deadlines
        try:
            await deadlines.within(self._seconds_left, self._seat.harness.answer(self), _OutOfTime)
        except _OutOfTime:
            self.end("max_seconds")
        if self._seconds_left is not None:
            self._seconds_left -= time.monotonic() - began
        self._record()
        await self._ask_stops()

    def can_go_on(self) -> bool:
        """Ends the run if a limit leaves no room for another reply."""
        max_turns = self._seat.config.max_turns
        if max_turns is not None and self.trace.num_turns >= max_turns:
            self.end("max_turns")
        elif self._tokens_left() == 0:
            self.end("max_output_tokens")
        elif self._seconds_left is not None and self._seconds_left <= 0:
            self.end("max_seconds")
        return self.trace.stop_reason is None

    def end(self, reason: str) -> None:
        """The first reason is the one kept."""
        if self.trace.stop_reason is None:
            self.trace.stop_reason = reason
            self.trace.is_truncated = reason in _TRUNCATIONS

    async def _ask_stops(self) -> None:
        if self._stops and self.trace.num_turns:
            self._record()
            for hook in self._stops:
                if self.trace.stop_reason is None and await self._rules.call(hook, self.available):
                    self.trace.stop_reason = hook.name

    def _record(self) -> None:
        """Lets hooks see messages that no reply follows yet, such as a tool's result."""
        if self.messages and not (self.trace.nodes and self.trace.nodes[-1].message is self.messages[-1]):
            self._seat.client.record(self.trace, self.messages, tools=self.tool_schemas)

    def _tokens_left(self) -> int | None:
        budget = self._seat.config.max_output_tokens
        return None if budget is None else max(0, budget - self.trace.completion_len)

    def _sampling(self) -> SamplingConfig:
        sampling, left = self._seat.sampling, self._tokens_left()
        if left is None:
            return sampling
        return sampling.model_copy(update={"max_completion_tokens": min(left, sampling.max_completion_tokens or left)})

    def _count(self, metric: str) -> None:
        self.trace.metrics[metric] = self.trace.metrics.get(metric, 0.0) + 1
