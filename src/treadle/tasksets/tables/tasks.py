"""From rows to tasks: which column is the prompt, which the answer, and what is left for `info`."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from pydantic import ValidationError

from treadle.core.errors import UsageError
from treadle.core.task import Task
from treadle.tasksets.tables.delimited import column_key
from treadle.tasksets.tables.rows import Row

# Names in the second group count only where the first has no match: data sets often have `answer` and `solution`.
_GUESSES = {
    "prompt": (("prompt", "question", "problem", "messages"), ("instruction", "input", "query", "task", "text")),
    "answer": (("answer", "answers"), ("target", "solution", "expected", "reference", "label", "output")),
}


def column_names(role: str, named: str | None = None) -> list[str]:
    """What the `prompt` or `answer` column may be called."""
    return [column_key(named)] if named else [name for group in _GUESSES[role] for name in group]


def rows_to_tasks(
    rows: Iterable[Row], prompt_column: str | None, answer_column: str | None, *, needs_answer: bool
) -> Iterator[tuple[str, Task]]:
    """Each task with its row's place. An answer is text, or a list of texts of which any is right."""
    columns: tuple[str | None, str | None] = None, None
    for row in rows:
        # Where answers are optional, the first row need not have the key.
        columns = (
            columns[0] or _choose_column(row, "prompt", prompt_column, required=True),
            columns[1] or _choose_column(row, "answer", answer_column, required=needs_answer),
        )
        if columns[0] == columns[1]:
            raise UsageError(
                f"{row.where}: {columns[0]!r} is both prompt and answer; set prompt_column and answer_column"
            )
        prompt, answer = (_cell(row, column) for column in columns)
        if prompt is None or (answer is None and needs_answer):
            raise UsageError(f"{row.where}: no value for {columns[0] if prompt is None else columns[1]!r}")
        info = {name: value for name, value in row.cells.items() if column_key(name) not in columns}
        try:
            yield row.where, Task(prompt=_as_prompt(prompt), answer=_as_answer(answer, row), info=info)
        except ValidationError:
            raise UsageError(f"{row.where}: a prompt is text or a list of chat messages, got {prompt!r:.80}") from None


def _choose_column(row: Row, role: str, named: str | None, *, required: bool) -> str | None:
    keys = [column_key(name) for name in row.cells]
    groups: Sequence[Sequence[str]] = [[column_key(named)]] if named else _GUESSES[role]
    for group in groups:
        found = [key for key in keys if key in group]
        if len(found) > 1:
            raise UsageError(f"{row.where}: {' and '.join(found)} could each be the {role}; set {role}_column")
        if found:
            return found[0]
    if named or required:
        problem = f"there is no column {named!r}" if named else f"cannot tell which column is the {role}"
        raise UsageError(f"{row.where}: {problem}; set {role}_column to one of: {', '.join(row.cells)}")
    return None


def _cell(row: Row, column: str | None) -> Any:
    """None for a cell that is missing or blank, however its format spells that."""
    value = next((value for name, value in row.cells.items() if column_key(name) == column), None)
    return None if _is_blank(value) else value


def _is_blank(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return not value.strip() if isinstance(value, str) else value is None or value == []


def _as_prompt(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


def _as_answer(value: Any, row: Row) -> Any:
    if isinstance(value, list):
        if any(_is_blank(entry) or isinstance(entry, list | dict) for entry in value):
            raise UsageError(f"{row.where}: a list of answers holds text or numbers, none blank; got {value!r:.80}")
        return [_as_answer(entry, row) for entry in value]
    if isinstance(value, dict):
        raise UsageError(f"{row.where}: an answer is text, a number or a list of them, got {value!r:.80}")
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, float):
        return format(Decimal(repr(value)), "f")  # str() would turn 0.00001 into 1e-05.
    return None if value is None else str(value)
