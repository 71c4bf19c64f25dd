"""The tasksets of the benchmarks, apart from the built-in reverse-words."""

import asyncio
import random
import zlib

import treadle as td
from treadle.tasksets.reverse_words import WORDS


class HashScored(td.Taskset):
    """The reward is a hash of the reply, so groups never tie and no work can be skipped."""

    @td.reward
    def text_hash(self, trace):
        return zlib.crc32(trace.last_reply.encode()) / 2**32


class LongPrompts(HashScored):
    def task(self, idx):
        words = " ".join(random.Random(idx).choices(WORDS, k=360))
        return td.Task(prompt=f"{words}\n\nWhich of these words occurs most often, and why?")


class Stories(HashScored):
    def task(self, idx):
        first, second, third = random.Random(idx).sample(WORDS, 3)
        return td.Task(prompt=f"Write a long story about the words {first}, {second} and {third}.")


class UnevenWaits(HashScored):
    """Each episode waits once, as on a tool: 0.1 s, or 3 s in one of twenty. A random model cannot call a real one."""

    class Config(td.TasksetConfig):
        seed: int = 0

    def __init__(self, config):
        super().__init__(config)
        self._draw = random.Random(config.seed)

    def task(self, idx):
        return td.Task(prompt=f"Say {idx}")

    async def setup(self):
        yield
        await asyncio.sleep(3 if self._draw.random() < 0.05 else 0.1)
