"""Ways to compare a reply with one expected answer."""

import re
import threading
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from treadle.core.errors import require_extra
from treadle.tasksets.numbers import last_number, parse_number


@dataclass(frozen=True)
class Scorer:
    read_answer: Callable[[str], Any]
    """Raises ValueError for an answer that no reply could match."""
    matches: Callable[[Any, str], bool]
    """Given what `read_answer` returned, and the reply."""


def exact() -> Scorer:
    return Scorer(_as_seen, lambda answer, reply: _as_seen(reply) == answer)


def _as_seen(text: str) -> str:
    """Without the differences that nobody can see in a table: how accents are stored, and no-break spaces."""
    return unicodedata.normalize("NFC", text).replace("\N{NO-BREAK SPACE}", " ").strip()


def numeric(tolerance: float) -> Scorer:
    def matches(answer: Fraction, reply: str) -> bool:
        given = last_number(reply)
        return given is not None and abs(given - answer) <= tolerance

    return Scorer(parse_number, matches)


def regex(pattern: str | None) -> Scorer:
    """With a pattern, its last match in the reply must equal the answer. Without, the answer is the pattern."""
    if pattern is None:
        return Scorer(compile_pattern, lambda answer, reply: answer.search(reply) is not None)
    finder = compile_pattern(pattern)

    def matches(answer: str, reply: str) -> bool:
        found = [match[1 if finder.groups else 0] or "" for match in finder.finditer(reply)]
        return bool(found) and _as_seen(found[-1]) == answer

    return Scorer(_as_seen, matches)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None


def math_verify() -> Scorer:
    require_extra("math", "math_verify", "The math-verify scorer")
    from math_verify import parse, verify

    def matches(answer: str, reply: str) -> bool:
        # Its own time limit is an alarm signal, which only the main thread can use. The hook's deadline still holds.
        seconds = 5 if threading.current_thread() is threading.main_thread() else None
        expected = parse(answer if "$" in answer.replace("\\$", "") else f"${answer}$", parsing_timeout=seconds)
        if not expected:
            raise ValueError(f"math-verify cannot read the expected answer {answer!r}")
        return bool(verify(expected, parse(reply, parsing_timeout=seconds), timeout_seconds=seconds))

    return Scorer(str.strip, matches)
