"""The growth benchmark's taskset, apart from the rest so that a worker imports nothing else."""

from collections.abc import Iterator

import treadle as td


class Numbered(td.Taskset):
    class Config(td.TasksetConfig):
        size: int = 4000

    def load(self) -> Iterator[td.Task]:
        for number in range(self.config.size):
            yield td.Task(prompt=f"Say {number}.", answer=str(number))

    @td.reward
    def exact(self, task: td.Task, trace: td.Trace) -> float:
        return float(trace.last_reply == task.answer)
