"""Messages are plain dicts in the OpenAI chat shape. Reasoning is under `reasoning_content`."""

import json
from collections.abc import Iterable
from typing import Any

Message = dict[str, Any]
ToolSchema = dict[str, Any]
"""`{"type": "function", "function": {"name": ..., "description": ..., "parameters": ...}}`"""

ROLES = ("system", "developer", "user", "assistant", "tool")


def text_of(message: Message) -> str:
    """The message's text, without images, reasoning or tool calls."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part["text"] for part in content if part.get("type") == "text")


def transcript(messages: list[Message]) -> str:
    lines = []
    for message in messages:
        calls = [f"[calls {json.dumps(call['function'])}]" for call in message.get("tool_calls") or []]
        lines.append(" ".join([f"{message['role']}:", text_of(message), *calls]))
    return "\n".join(lines)


def as_messages(turn: str | Message | Iterable[Message]) -> list[Message]:
    """Reads what a user's code gave as a turn. Bare text is a user message."""
    if isinstance(turn, str):
        return [{"role": "user", "content": turn}]
    if not isinstance(turn, Iterable):
        raise ValueError(f"expected text or messages, got {turn!r}")
    messages = [turn] if isinstance(turn, dict) else list(turn)
    for message in messages:
        if not isinstance(message, dict) or message.get("role") not in ROLES:
            raise ValueError(f"a message is a dict whose role is one of {', '.join(ROLES)}; got {message!r}")
        if not isinstance(message.get("content"), str | list | None):
            raise ValueError(f"a message's content is text or a list of parts; got {message['content']!r}")
    return messages
