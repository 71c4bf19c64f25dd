"""What the API adapters share: the request and answer that each translates, and `answer`, which samples the reply."""

import json
import logging
import operator
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import chain
from typing import Any, Generic, Literal, Protocol, TypeVar, cast

import msgspec

from treadle.clients.base import estimate_tokens
from treadle.clients.openai_api import FunctionSpec, ImagePart, Json, TextPart, function_call
from treadle.core.messages import Message, ToolSchema, text_of, with_tool_images_apart
from treadle.core.node import FinishReason, Node, Usage
from treadle.core.trace import Trace
from treadle.envs.conversation import Conversation
from treadle.envs.execution.tools import tool_schema
from treadle.rendering.history import ProgramHistory
from treadle.system.http_server import BadRequest

logger = logging.getLogger(__name__)

T = TypeVar("T")

ToolChoice = Literal["auto", "none", "required"] | Json


@dataclass(frozen=True, kw_only=True)
class GatewayRequest:
    messages: list[Message]
    tools: Sequence[FunctionSpec]
    tool_choice: ToolChoice = "auto"
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    json_schema: Json | None = None
    """The shape that the reply should have."""
    wants_reasoning: bool = True
    ignored: Sequence[str] = ()
    """What the adapter has left out, such as a hosted tool."""


@dataclass(frozen=True, kw_only=True)
class GatewayAnswer:
    """A reply as the program gets it. With only a model, it stands for one that is still being sampled."""

    model: str
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    text: str = ""
    reasoning: str = ""
    calls: list[Json] = field(default_factory=list)
    finish_reason: FinishReason = "stop"
    stop_string: str | None = None
    usage: Usage = field(default_factory=lambda: Usage(0, 0))


class EventStream(Protocol):
    """Writes one response as server-sent events: `begin`, any number of `keep_alive`, and `finish` or `fail`."""

    def begin(self, answer: GatewayAnswer) -> Iterator[bytes]:
        """Yields the opening events, which must not depend on the reply: it may not have been sampled yet."""

    def keep_alive(self, answer: GatewayAnswer) -> bytes:
        """Returns an event that adds nothing. A comment would not do, since clients time the events that they parse."""

    def finish(self, answer: GatewayAnswer) -> Iterator[bytes]: ...

    def fail(self, answer: GatewayAnswer, status: int, message: str, code: str | None) -> bytes: ...


class ApiAdapter(Protocol):
    """Translates one provider's API. A request that it cannot take raises `BadRequest`, and the program may go on."""

    known: Collection[str]
    """The parameters that it reads, and those that ask nothing of the reply. Any other is reported as ignored."""

    def read(self, body: Json) -> GatewayRequest: ...

    def write(self, body: Json, answer: GatewayAnswer) -> Json:
        """Returns the response to a request that `read` has accepted."""

    def stream(self, body: Json) -> EventStream:
        """Returns a writer of that response as events."""


class TurnReader(Generic[T]):
    """Checks that a request's turns are of `kind`, and makes messages of them.

    Programs send all turns again. Those that `BodyDecoder` has reused are not read a second time.
    """

    def __init__(self, kind: Any, read: Callable[[T], Iterable[Message]]) -> None:
        self._kind, self._read = kind, read
        self._turns: list[Any] = []
        self._messages: list[list[Message]] = []

    def messages(self, turns: list[Any]) -> list[Message]:
        known = [*map(operator.is_, turns, self._turns), False].index(False)
        added = [self._checked(turn, at) for at, turn in enumerate(turns[known:], known)]
        self._turns, self._messages = turns, self._messages[:known] + [list(self._read(turn)) for turn in added]
        return list(chain.from_iterable(self._messages))

    def _checked(self, turn: Any, at: int) -> T:
        try:
            return cast(T, msgspec.convert(turn, self._kind))
        except msgspec.ValidationError as error:
            cause, _, path = str(error).partition(" - at `$")
            raise BadRequest(f"the request is not valid: {cause} - at `$.messages[{at}]{path or '`'}") from None


def checked(value: Any, kind: type[T], where: str = "the request") -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise BadRequest(f"{where} is not valid: {error}") from None


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def content_of(parts: str | Sequence[TextPart | ImagePart]) -> str | list[Json]:
    """Returns a message's content, as plain text where that loses nothing, since not every endpoint takes a list."""
    match parts:
        case str(text) | [TextPart(text)]:
            return text
    return [_as_dict(part) for part in parts] or ""


def _as_dict(part: TextPart | ImagePart) -> Json:
    if isinstance(part, TextPart):
        return text_part(part.text)
    url, detail = part.image_url.url, part.image_url.detail
    return {"type": "image_url", "image_url": {"url": url} | ({"detail": detail} if detail else {})}


async def answer(
    conversation: Conversation, history: ProgramHistory, adapter: ApiAdapter, body: Json, pending: GatewayAnswer
) -> GatewayAnswer | None:
    """Samples the reply to a request, and fills in `pending`. None once a limit or a stop hook has ended the run."""
    request = adapter.read(body)
    sent, tools = _prompt(request)
    messages = history.as_recorded(sent, tools)
    _note_ignored(conversation.trace, request, body, adapter)
    reply = await conversation.reply_to(messages, tools, request.max_tokens)
    if reply is None:
        return None
    history.note_reply(sent, tools, reply)
    if tools:
        metrics, calls = conversation.trace.metrics, reply.message.get("tool_calls", ())
        metrics["program_tool_calls"] = metrics.get("program_tool_calls", 0.0) + len(calls)
    # Programs compact their history by the usage, so an endpoint that reports none gets an estimate.
    usage = reply.usage or Usage(conversation.count_tokens(messages, tools), estimate_tokens([reply.message]))
    return _as_asked(reply, request, replace(pending, usage=usage))


def count_tokens(conversation: Conversation, history: ProgramHistory, request: GatewayRequest) -> int:
    sent, tools = _prompt(request)
    return conversation.count_tokens(history.as_recorded(sent, tools), tools)


def _prompt(request: GatewayRequest) -> tuple[list[Message], list[ToolSchema] | None]:
    """Returns the messages and tools that a request asks the model to be shown."""
    if not request.messages:
        raise BadRequest("there is no message to reply to")
    offered = [] if request.tool_choice == "none" else request.tools
    tools = [
        tool_schema(tool.name, tool.description or "", tool.parameters or {"type": "object", "properties": {}})
        for tool in offered
    ] or None
    return _with_format(with_tool_images_apart(request.messages), request.json_schema), tools


def _as_asked(reply: Node, request: GatewayRequest, pending: GatewayAnswer) -> GatewayAnswer:
    """Applies the request's stop strings to what the program gets. The trace keeps all that was sampled."""
    assert reply.finish_reason is not None
    text = text_of(reply.message)
    stop = min((stop for stop in request.stop if stop and stop in text), key=text.index, default=None)
    calls = [] if stop else reply.message.get("tool_calls", [])
    return replace(
        pending,
        text=text.partition(stop)[0] if stop else text,
        reasoning=reply.message.get("reasoning_content", "") if request.wants_reasoning else "",
        calls=[function_call(call["id"], **call["function"]) for call in calls],
        finish_reason="stop" if stop else reply.finish_reason,
        stop_string=stop,
    )


def _with_format(messages: list[Message], schema: Json | None) -> list[Message]:
    """Asks for the schema in the system message. Constrained decoding would not sample from the trained policy."""
    if schema is None:
        return messages
    ask = f"Give your final answer as JSON alone, matching this schema: {json.dumps(schema, ensure_ascii=False)}"
    first, content = messages[0], messages[0]["content"]
    if first["role"] not in ("system", "developer"):
        return [{"role": "system", "content": ask}, *messages]
    content = f"{content}\n\n{ask}" if isinstance(content, str) else [*content, text_part(f"\n\n{ask}")]
    return [{**first, "content": content}, *messages[1:]]


def _note_ignored(trace: Trace, request: GatewayRequest, body: Json, adapter: ApiAdapter) -> None:
    """Records the parameters that were given and have no effect, and warns of each once."""
    known = {"model", "metadata", *adapter.known}
    names = [name for name, value in body.items() if name not in known and value not in ([], {})]
    names += request.ignored
    if any(tool.strict for tool in request.tools):
        names.append("strict")
    if request.tool_choice not in ("auto", "none"):
        names.append("tool_choice")
    if names:
        trace.info["ignored_parameters"] = sorted({*trace.info.get("ignored_parameters", []), *names})
    for name in names:
        _warn_once(name)


@cache
def _warn_once(name: str) -> None:
    logger.warning("The program sets %r, which has no effect: replies are sampled with the run's settings", name)
