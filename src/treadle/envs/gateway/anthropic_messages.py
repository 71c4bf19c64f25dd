"""Anthropic's Messages API."""

import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from treadle.clients.openai_api import (
    FunctionSpec,
    ImagePart,
    ImageUrl,
    Json,
    TextPart,
    TokenLimit,
    assistant_message,
    event,
    function_call,
)
from treadle.core.codec import from_outside_json
from treadle.core.messages import Message, text_of
from treadle.envs.gateway.adapter import (
    ApiAdapter,
    EventStream,
    GatewayAnswer,
    GatewayRequest,
    TurnReader,
    checked,
    content_of,
    text_part,
)
from treadle.system.http_server import BadRequest

_LABELS = ("cache_control", "service_tier")
_STOP_REASONS = {"stop": "end_turn", "tool_calls": "tool_use", "length": "max_tokens"}
_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
_INVALID = "INVALID_JSON"
"""A call's input must be an object here, so arguments that are not one travel as text under this key."""


class _Base64Source(Struct, tag="base64"):
    media_type: str
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class _UrlSource(Struct, tag="url"):
    url: str


class _ImageBlock(Struct, tag="image"):
    source: _Base64Source | _UrlSource


class _ThinkingBlock(Struct, tag="thinking"):
    thinking: str


class _ToolUse(Struct, tag="tool_use"):
    id: str
    name: str
    input: Json


class _ToolReference(Struct, tag="tool_reference"):
    """What a search for tools finds. The model is shown every tool from the start, deferred or not."""

    tool_name: str


class _Document(Struct, tag="document"):
    """A file that a tool has read, such as a PDF. To refuse it would end a run for what the model chose to open."""


class _ToolResult(Struct, tag="tool_result"):
    tool_use_id: str
    content: str | list[TextPart | _ImageBlock | _ToolReference | _Document] | None = None
    is_error: bool | None = None


class _SystemTurn(Struct, tag="system", tag_field="role"):
    content: str | list[TextPart]


class _UserTurn(Struct, tag="user", tag_field="role"):
    content: str | list[TextPart | _ImageBlock | _ToolResult]


class _AssistantTurn(Struct, tag="assistant", tag_field="role"):
    content: str | list[TextPart | _ThinkingBlock | _ToolUse]


class _AnthropicTool(Struct):
    name: str
    input_schema: Json
    type: Literal["custom"] | None = None
    description: str | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "none", "any", "tool"] = "auto"


class _ThinkingOptions(Struct):
    type: str = "disabled"


class _SchemaFormat(Struct):
    schema: Json


class _OutputOptions(Struct):
    format: _SchemaFormat | None = None


class _MessagesRequest(Struct):
    messages: Annotated[list[Any], Meta(min_length=1)]
    max_tokens: TokenLimit | None = None
    system: str | list[TextPart] = ""
    tools: list[_AnthropicTool] = []
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    stop_sequences: list[str] = []
    thinking: _ThinkingOptions = field(default_factory=_ThinkingOptions)
    output_config: _OutputOptions = field(default_factory=_OutputOptions)
    stream: bool = False


class AnthropicMessages(ApiAdapter):
    known = (*_MessagesRequest.__struct_fields__, *_LABELS)

    def __init__(self) -> None:
        self._turns = TurnReader(_SystemTurn | _UserTurn | _AssistantTurn, _read_turn)

    def read(self, body: Json) -> GatewayRequest:
        request = self.read_prompt(body)
        if request.max_tokens is None:
            raise BadRequest("the request is not valid: it lacks max_tokens")
        if request.messages and request.messages[-1]["role"] == "assistant":
            raise BadRequest("a reply cannot be prefilled here: the last message must be the user's")
        return request

    def read_prompt(self, body: Json) -> GatewayRequest:
        """Reads a request whose tokens are to be counted, which need not be one that can be answered."""
        given = checked(body, _MessagesRequest)
        system = _read_turn(_SystemTurn(given.system)) if given.system else ()
        choice = given.tool_choice.type
        return GatewayRequest(
            messages=[*system, *self._turns.messages(given.messages)],
            tools=[FunctionSpec(tool.name, tool.description, tool.input_schema, tool.strict) for tool in given.tools],
            tool_choice="auto" if choice == "auto" else "none" if choice == "none" else "required",
            max_tokens=given.max_tokens,
            stop=given.stop_sequences,
            json_schema=given.output_config.format.schema if given.output_config.format else None,
            wants_reasoning=given.thinking.type != "disabled",
        )

    def write(self, body: Json, answer: GatewayAnswer) -> Json:
        return {
            "id": f"msg_{answer.id}",
            "type": "message",
            "role": "assistant",
            "model": answer.model,
            "content": list(_write_blocks(answer)),
            "stop_reason": "stop_sequence" if answer.stop_string else _STOP_REASONS[answer.finish_reason],
            "stop_sequence": answer.stop_string,
            "usage": {"input_tokens": answer.usage.prompt_tokens, "output_tokens": answer.usage.completion_tokens},
        }

    def stream(self, body: Json) -> EventStream:
        return _MessageStream(partial(self.write, body))


class _MessageStream(EventStream):
    def __init__(self, write: Callable[[GatewayAnswer], Json]) -> None:
        self._write = write

    def begin(self, answer: GatewayAnswer) -> Iterator[bytes]:
        usage = {"input_tokens": answer.usage.prompt_tokens, "output_tokens": 0}
        begun: Json = {**self._write(answer), "stop_reason": None, "stop_sequence": None, "content": [], "usage": usage}
        yield event({"type": "message_start", "message": begun})

    def keep_alive(self, answer: GatewayAnswer) -> bytes:
        return event({"type": "ping"})

    def fail(self, answer: GatewayAnswer, status: int, message: str, code: str | None) -> bytes:
        return event(anthropic_error(status, message))

    def finish(self, answer: GatewayAnswer) -> Iterator[bytes]:
        response = self._write(answer)
        ending = {key: response[key] for key in ("stop_reason", "stop_sequence")}
        for index, block in enumerate(response["content"]):
            empty, deltas = _split_block(block)
            yield event({"type": "content_block_start", "index": index, "content_block": {**block, **empty}})
            yield from (event({"type": "content_block_delta", "index": index, "delta": delta}) for delta in deltas)
            yield event({"type": "content_block_stop", "index": index})
        yield event({"type": "message_delta", "delta": ending, "usage": response["usage"]})
        yield event({"type": "message_stop"})


def anthropic_error(status: int, message: str) -> Json:
    return {"type": "error", "error": {"type": _ERROR_TYPES.get(status, "invalid_request_error"), "message": message}}


def _read_turn(turn: _SystemTurn | _UserTurn | _AssistantTurn) -> Iterator[Message]:
    if isinstance(turn, _SystemTurn):
        yield {"role": "system", "content": _read_content(turn.content)}
        return
    blocks = [TextPart(turn.content)] if isinstance(turn.content, str) else turn.content
    shown = [block for block in blocks if isinstance(block, TextPart | _ImageBlock)]
    if isinstance(turn, _AssistantTurn):
        reasoning = "".join(block.thinking for block in blocks if isinstance(block, _ThinkingBlock))
        calls = (_read_call(block) for block in blocks if isinstance(block, _ToolUse))
        yield assistant_message(text_of({"content": _read_content(shown)}), reasoning, calls)
        return
    yield from (_read_result(block) for block in blocks if isinstance(block, _ToolResult))
    if shown or not blocks:
        yield {"role": "user", "content": _read_content(shown)}


def _read_content(content: str | Sequence[TextPart | _ImageBlock | _ToolReference | _Document]) -> str | list[Json]:
    return content if isinstance(content, str) else content_of([_read_part(part) for part in content])


def _read_part(part: TextPart | _ImageBlock | _ToolReference | _Document) -> TextPart | ImagePart:
    match part:
        case _ImageBlock():
            return ImagePart(ImageUrl(part.source.url))
        case _ToolReference():
            return TextPart(f"The tool {part.tool_name} is available.\n")
        case _Document():
            return TextPart("[A document, which this model cannot be shown.]")
    return part


def _read_call(call: _ToolUse) -> Json:
    raw = call.input.get(_INVALID)
    arguments = raw if isinstance(raw, str) else json.dumps(call.input, ensure_ascii=False)
    return function_call(call.id, call.name, arguments)


def _read_result(result: _ToolResult) -> Message:
    content = _read_content(result.content or "")
    if result.is_error and not text_of({"content": content}).startswith("Error"):  # A chat message has no such flag.
        content = f"Error: {content}" if isinstance(content, str) else [text_part("Error: "), *content]
    return {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}


def _write_blocks(answer: GatewayAnswer) -> Iterator[Json]:
    if answer.reasoning:
        yield {"type": "thinking", "thinking": answer.reasoning, "signature": answer.id}
    if answer.text or not answer.calls:
        yield text_part(answer.text)
    for call in answer.calls:
        function = call["function"]
        yield {"type": "tool_use", "id": call["id"], "name": function["name"], "input": _input(function["arguments"])}


def _input(arguments: str) -> Json:
    try:
        return from_outside_json(arguments or "{}", Json)
    except ValueError:
        return {_INVALID: arguments}


def _split_block(block: Json) -> tuple[Json, list[Json]]:
    """Splits a block for streaming: the fields that are empty when it starts, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = [name for name in block if name != "type"]
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]
