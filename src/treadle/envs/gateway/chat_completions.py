"""OpenAI's Chat Completions API."""

from collections.abc import Iterator
from typing import Any, Literal

from msgspec import Struct, field

from treadle.clients.openai_api import (
    END_OF_STREAM,
    ChatMessage,
    ChatRequest,
    ChatToolCall,
    CompletionWriter,
    Json,
    assistant_message,
    event,
    function_call,
    openai_error,
)
from treadle.core.messages import Message, text_of
from treadle.envs.gateway.adapter import (
    ApiAdapter,
    EventStream,
    GatewayAnswer,
    GatewayRequest,
    ToolChoice,
    TurnReader,
    checked,
    content_of,
)
from treadle.system.http_server import BadRequest

LABELS = ("user", "safety_identifier", "prompt_cache_key", "prompt_cache_retention", "store", "stream_options")
"""Parameters that ask nothing of the reply."""


class OutputFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    schema: Json | None = None

    @property
    def wanted(self) -> Json | None:
        return None if self.type == "text" else self.schema or {"type": "object"}


class _ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: OutputFormat = field(default_factory=OutputFormat)


class _GatewayChatRequest(ChatRequest, kw_only=True):
    messages: list[Any]
    tool_choice: ToolChoice = "auto"
    response_format: _ResponseFormat = field(default_factory=_ResponseFormat)
    n: int = 1


class ChatCompletions(ApiAdapter):
    known = (*_GatewayChatRequest.__struct_fields__, *LABELS)

    def __init__(self) -> None:
        self._turns = TurnReader[ChatMessage](ChatMessage, lambda given: [_read_message(given)])

    def read(self, body: Json) -> GatewayRequest:
        given = checked(body, _GatewayChatRequest)
        if given.n != 1:
            raise BadRequest("n must be 1: send a request for each reply")
        return GatewayRequest(
            messages=self._turns.messages(given.messages),
            tools=[tool.function for tool in given.tools],
            tool_choice=given.tool_choice,
            max_tokens=given.token_limit,
            stop=given.stop_strings,
            json_schema=OutputFormat(given.response_format.type, given.response_format.json_schema.schema).wanted,
        )

    def write(self, body: Json, answer: GatewayAnswer) -> Json:
        message = assistant_message(answer.text, answer.reasoning, answer.calls)
        return CompletionWriter(answer.id, answer.model).whole([(message, answer.finish_reason)], answer.usage)

    def stream(self, body: Json) -> EventStream:
        return _ChunkStream(bool(body.get("stream_options", {}).get("include_usage")))


class _ChunkStream(EventStream):
    def __init__(self, includes_usage: bool) -> None:
        self._includes_usage = includes_usage

    def begin(self, answer: GatewayAnswer) -> Iterator[bytes]:
        self._writer = CompletionWriter(answer.id, answer.model)
        return iter(())

    def keep_alive(self, answer: GatewayAnswer) -> bytes:
        return self._writer.delta_event(0, {})

    def finish(self, answer: GatewayAnswer) -> Iterator[bytes]:
        yield self._writer.delta_event(0, assistant_message(answer.text, answer.reasoning, answer.calls))
        yield self._writer.delta_event(0, {}, answer.finish_reason)
        if self._includes_usage:
            yield self._writer.usage_event(answer.usage)
        yield END_OF_STREAM

    def fail(self, answer: GatewayAnswer, status: int, message: str, code: str | None) -> bytes:
        return event(openai_error(status, message, code))


def _read_message(given: ChatMessage) -> Message:
    if given.role == "tool" and given.tool_call_id is None:
        raise BadRequest("a tool message needs a tool_call_id")
    if given.role != "assistant" and given.content is None:
        raise BadRequest(f"a {given.role} message needs content")
    message: Message = {"role": given.role, "content": content_of(given.content or "")}
    if given.role == "tool":
        return message | {"tool_call_id": given.tool_call_id}
    if given.role == "assistant":
        message = assistant_message(text_of(message), given.reasoning_content, map(_read_call, given.tool_calls or []))
    return message | {"name": given.name} if given.name else message


def _read_call(call: ChatToolCall) -> Json:
    if call.id is None or not isinstance(call.function.arguments, str):
        raise BadRequest("a tool call needs an id, and its arguments as a string")
    return function_call(call.id, call.function.name, call.function.arguments)
