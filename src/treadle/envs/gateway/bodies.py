"""Decodes a program's requests. Each repeats nearly all of the one before, and that part is decoded only once."""

from typing import Any, NamedTuple

from msgspec import Raw

from treadle.clients.openai_api import Json
from treadle.core.codec import from_json
from treadle.system.limits import check_nesting


class _Parameter(NamedTuple):
    text: bytes
    value: Any
    ends: list[int]
    """For a list of objects, where each ends in `text`."""


class BodyDecoder:
    """Decodes JSON objects. A parameter that is written as last time, or the start of a list that is, is reused.

    Reused values are the very same objects, so they must not be changed.
    """

    def __init__(self) -> None:
        self._last: dict[str, _Parameter] = {}

    def decode(self, data: bytes) -> Json:
        """Raises `ValueError` unless `data` is a JSON object within the limit on nesting."""
        texts = from_json(data, dict[str, Raw])
        self._last = {name: _decode(bytes(text), self._last.get(name)) for name, text in texts.items()}
        return {name: parameter.value for name, parameter in self._last.items()}


def _decode(text: bytes, last: _Parameter | None) -> _Parameter:
    if last and last.text == text:
        return last
    ends = _shared_ends(text, last) if last else []
    shared = last.value[: len(ends)] if last and ends else []
    rest = b"[" + text[ends[-1] :].lstrip().removeprefix(b",") if ends else text
    value: Any = from_json(rest, object)
    check_nesting([value])  # It lies one level deep in the body.
    if not isinstance(value, list):
        return _Parameter(text, value, [])
    # A number could be the start of a longer one, but an object's text is never the start of another's.
    if not all(isinstance(item, dict) for item in value):
        return _Parameter(text, shared + value, [])
    for item in from_json(rest, list[Raw]):
        ends.append(text.index(b"{", ends[-1] if ends else 0) + len(item))
    return _Parameter(text, shared + value, ends)


def _shared_ends(text: bytes, last: _Parameter) -> list[int]:
    """Returns the ends of the items with which both lists start. Some programs mark their newest turns for a cache."""
    before, count = memoryview(last.text), len(last.ends)
    step = 1
    while count > 0 and not text.startswith(before[: last.ends[count - 1]]):
        count, step = count - step, 2 * step
    return last.ends[: max(count, 0)]
