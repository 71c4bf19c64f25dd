"""What a tool returns, as the content of a message."""

import sys
from typing import Any

from pydantic_core import PydanticSerializationError, to_json

from treadle.clients.replies import encodable
from treadle.core.images import image_part
from treadle.core.secrets import redact_data

Content = str | list[dict[str, Any]]
"""Parts only where there is an image."""


def as_content(result: Any) -> Content:
    """An image, or a list with images among other things, becomes parts. All else becomes text."""
    items = result if isinstance(result, list | tuple) else [result]
    if not any(_is_picture(item) or _is_part(item, "image_url") for item in items):
        return _as_text(result)
    return [_as_part(item) for item in items]


def _as_part(item: Any) -> dict[str, Any]:
    if _is_picture(item):
        return image_part(item)
    if _is_part(item, "image_url"):
        return dict(item)
    return {"type": "text", "text": _as_text(item["text"] if _is_part(item, "text") else item)}


def sendable(content: Content) -> Content:
    """Without secrets, and without what UTF-8 cannot hold, as when a tool echoes an escape such as \\ud800."""
    if isinstance(content, str):
        return redact_data(encodable(content))
    return [{**part, "text": sendable(part["text"])} if part["type"] == "text" else part for part in content]


def text_length(content: Content) -> int:
    return len(content) if isinstance(content, str) else sum(len(part.get("text", "")) for part in content)


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    try:
        return to_json(value, fallback=str).decode()
    except PydanticSerializationError:  # Such as half a surrogate pair, which the model may have put there.
        return repr(value)


def _is_part(item: Any, kind: str) -> bool:
    return isinstance(item, dict) and item.get("type") == kind and kind in item


def _is_picture(item: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # A tool that made one has imported it.
    return pillow is not None and isinstance(item, pillow.Image)
