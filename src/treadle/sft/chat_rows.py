"""A row of chat data as a trace, in which the messages to learn are the replies. A bad row raises ValueError."""

from typing import Any

from treadle.clients.history import new_node
from treadle.clients.rendering.tags import json_object
from treadle.clients.replies import add_reply
from treadle.core.codec import from_outside_json
from treadle.core.messages import ROLES, Message, ToolSchema, is_parts, text_of
from treadle.core.task import Task
from treadle.core.trace import Trace
from treadle.sft.config import DataConfig
from treadle.tasksets.tables.delimited import column_key


def row_to_trace(row: dict[str, Any], config: DataConfig) -> Trace:
    cells = {column_key(name): value for name, value in row.items() if value not in (None, "", [])}
    context, taught = _split_row(cells, config, columns=list(row))
    tools = [_read_tool(tool) for tool in _as_list(cells.get("tools", []), "tools")]
    trace = Trace(task=Task())
    parent = None
    for index, given in enumerate([*context, *taught]):
        try:
            message = _read_message(given)
            has_loss = message.pop("weight", 1) == 1 and message["role"] == "assistant" and index >= len(context)
            if has_loss:
                _check_reply(message, is_first=parent is None)
                add_reply(trace, parent, message)
            else:
                trace.add_node(new_node(parent, message, tools))
        except ValueError as error:
            raise ValueError(f"message {index + 1} {error}") from None
        parent = index
    if not trace.num_turns:
        raise ValueError("there is no assistant message to learn from")
    return trace


def _split_row(cells: dict[str, Any], config: DataConfig, columns: list[str]) -> tuple[list[Any], list[Any]]:
    """The messages that are only context, and those among which the assistant's carry loss."""
    names = config.messages_column, config.prompt_column, config.completion_column
    messages, prompt, completion = (cells.get(column_key(name)) for name in names)
    if messages is not None:
        context, taught = [], _as_list(messages, names[0])
    elif prompt is not None and completion is not None:
        context, taught = _as_turn(prompt, "user", names[1]), _as_turn(completion, "assistant", names[2])
    else:
        raise ValueError(
            f"a row needs a value for {names[0]!r}, or for both {names[1]!r} and {names[2]!r}; its columns are "
            f"{', '.join(columns) or 'none'}. Other names go in data.messages_column, prompt_column and "
            "completion_column"
        )
    has_system = any(isinstance(message, dict) and message.get("role") == "system" for message in context + taught)
    if "system" in cells and not has_system:
        context = _as_turn(cells["system"], "system", "system") + context
    return context, taught


def _as_list(value: Any, column: str) -> list[Any]:
    """Spreadsheets, and many datasets, hold a list as JSON text."""
    if isinstance(value, str):
        try:
            value = from_outside_json(value, object)
        except ValueError as error:
            raise ValueError(f"{column} must be a list, but is text that is not JSON ({error})") from None
    if not isinstance(value, list):
        raise ValueError(f"{column} must be a list, got {value!r:.80}")
    return value


def _as_turn(value: Any, role: str, column: str) -> list[Any]:
    if type(value) in (str, int):
        return [{"role": role, "content": str(value)}]
    if not isinstance(value, list | dict):
        raise ValueError(f"{column} must be text or messages, got {value!r:.80}")
    return value if isinstance(value, list) else [value]


def _read_tool(tool: Any) -> ToolSchema:
    function: Any = tool.get("function", tool) if isinstance(tool, dict) else None
    if not _is_named(function):
        raise ValueError(f"a tool is a function's schema with a name, got {tool!r:.80}")
    return {"type": "function", "function": {key: value for key, value in function.items() if key != "type"}}


def _is_named(function: Any) -> bool:
    return isinstance(function, dict) and isinstance(function.get("name"), str) and function["name"] != ""


def _read_message(given: Any) -> Message:
    if not isinstance(given, dict) or given.get("role") not in ROLES:
        raise ValueError(f"needs a role, one of {', '.join(ROLES)}; got {given!r:.80}")
    message = {key: value for key, value in given.items() if value is not None}
    content = message.get("content")
    if not (isinstance(content, str) or is_parts(content) or (content is None and message["role"] == "assistant")):
        raise ValueError(f"needs content that is text or a list of parts, got {content!r:.80}")
    if message.get("weight", 1) not in (0, 1):
        raise ValueError(f"has weight {message['weight']!r:.80}; a weight is 0 (no loss) or 1")
    if "function_call" in message:
        raise ValueError("has a function_call; write it as tool_calls")
    if "tool_calls" in message:
        message["tool_calls"] = [_check_call(call) for call in _as_list(message["tool_calls"] or [], "tool_calls")]
    return message


def _check_call(call: Any) -> Any:
    function: Any = call.get("function") if isinstance(call, dict) else None
    if not _is_named(function):
        raise ValueError(f'has a tool call that is not {{"function": {{"name": ..., "arguments": ...}}}}: {call!r:.80}')
    if json_object(function.get("arguments") or {}) is None:
        raise ValueError(f"calls {function['name']} with arguments that are not a JSON object")
    return call


def _check_reply(message: Message, *, is_first: bool) -> None:
    if is_first:
        raise ValueError("is the assistant's, so it replies to nothing; put a system or user message before it")
    if not text_of(message).strip() and not message.get("tool_calls"):
        raise ValueError("is the assistant's and is empty; give it content or tool_calls, or a weight of 0")
