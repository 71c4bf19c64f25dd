"""What a tool returns, as the content of a message."""

import sys
from typing import Any

from pydantic_core import to_json

from treadle.core.images import image_part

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
    return {"type": "text", "text": sendable(_as_text(item["text"] if _is_part(item, "text") else item))}


def sendable(text: str) -> str:
    """A tool that echoes an escape such as \\ud800 would otherwise hand back text that cannot be sent."""
    return text.encode(errors="backslashreplace").decode()


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else to_json(value, fallback=str).decode()


def _is_part(item: Any, kind: str) -> bool:
    return isinstance(item, dict) and item.get("type") == kind and kind in item


def _is_picture(item: Any) -> bool:
    pillow = sys.modules.get("PIL.Image")  # A tool that made one has imported it.
    return pillow is not None and isinstance(item, pillow.Image)
