"""Where each episode is in `traces.jsonl`, and the few facts that it is looked up by.

They are kept in a temporary SQLite file with a small cache, so memory grows with neither episodes nor their size.
"""

import asyncio
import sqlite3
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec

from treadle.core.episode import EPISODE_FORMAT, Episode
from treadle.core.errors import UsageError
from treadle.monitor.records import Row, decode_episode
from treadle.monitor.viewer.tail import Tail

_SCHEMA = """
CREATE TABLE episodes (
    line INTEGER PRIMARY KEY, offset, split, step, source, task, task_hash, group_id, slot, status, reward
)
"""


class _TraceFacts(msgspec.Struct, gc=False):
    reward: float | None = 0.0
    rewards: dict[str, float] = {}
    error: dict[str, Any] | None = None


class _EpisodeFacts(msgspec.Struct, gc=False):
    """The part of `Episode` that is indexed. Decoding it skips the nodes, which are nearly all of a line."""

    format: int
    env: str
    task_idx: int
    task_hash: str | None = None
    slot: int = 0
    traces: list[_TraceFacts] = []
    error: dict[str, Any] | None = None
    split: str | None = None
    step: int | None = None
    group: int | None = None
    status: str | None = None


_FACTS_DECODER = msgspec.json.Decoder(_EpisodeFacts)


def _columns(data: bytes, where: str) -> tuple[Any, ...]:
    """An eval run's episodes have no split, step, group or status, so they are filed as one eval at step 0."""
    facts: _EpisodeFacts | Episode | None = None
    with suppress(ValueError):
        facts = _FACTS_DECODER.decode(data)
    if facts is None or facts.format > EPISODE_FORMAT:
        facts = decode_episode(data, where)  # It says what is wrong.
    has_failed = facts.error is not None or any(trace.error for trace in facts.traces)
    rewards = [trace.reward for trace in facts.traces if trace.rewards and trace.reward is not None]
    reward = None if has_failed else fmean(rewards or [0.0])
    status = facts.status or ("failed" if has_failed else "scored")
    place = (facts.split or "eval", facts.step or 0, facts.env, facts.task_idx, facts.task_hash, facts.group or 0)
    return (*place, facts.slot, status, reward)


class EpisodeIndex:
    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect("")
        self._database.row_factory = sqlite3.Row
        self._database.execute(_SCHEMA)
        self.tail = Tail(path, _columns, on_restart=lambda: self._database.execute("DELETE FROM episodes"))
        self._reader: asyncio.Task[None] | None = None

    async def catch_up(self, patience: float | None = None) -> None:
        """Returns when the file has been read, or after `patience` seconds. The reading goes on either way."""
        self._read_chunk()  # At once, so that a file that was cut back is noticed before any answer.
        if self._reader is None or self._reader.done():
            self._reader = asyncio.create_task(self._read_rest())
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.shield(self._reader), patience)

    def select(self, sql: str, *values: object) -> list[Row]:
        return [dict(row) for row in self._database.execute(sql, values)]

    def column(self, sql: str, *values: object) -> list[Any]:
        return [row[0] for row in self._database.execute(sql, values)]

    def facts(self, line: int) -> Row:
        if found := self.select("SELECT * FROM episodes WHERE line = ?", line):
            return found[0]
        raise UsageError(f"{self.tail.path} has no episode on line {line}; a resume may have set it aside")

    def raw(self, line: int) -> bytes:
        with self.tail.path.open("rb") as file:
            file.seek(self.facts(line)["offset"])
            return file.readline()

    def episode(self, line: int) -> Episode:
        return decode_episode(self.raw(line), f"{self.tail.path}, line {line}")

    def close(self) -> None:
        if self._reader:
            self._reader.cancel()
        self._database.close()

    async def _read_rest(self) -> None:
        while not self.tail.is_caught_up:
            self._read_chunk()
            await asyncio.sleep(0)

    def _read_chunk(self) -> None:
        rows = [(line, offset, *columns) for line, offset, columns in self.tail.read_chunk()]
        with self._database:
            self._database.executemany("INSERT INTO episodes VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
