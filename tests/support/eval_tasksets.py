"""Small tasksets for testing evals. `echo` answers them all correctly."""

from pathlib import Path

import treadle as td


def echo(messages):
    return messages[-1]["content"]


class Echo(td.Taskset):
    class Config(td.TasksetConfig):
        size: int = 6
        path: str | None = None
        """A file of prompts, one a line, in place of the numbers."""

    def load(self):
        prompts = Path(self.config.path).read_text().split() if self.config.path else range(self.config.size)
        return [td.Task(prompt=str(prompt), answer=str(prompt)) for prompt in prompts]

    @td.reward
    def exact(self, task, trace):
        return float(trace.last_reply == task.answer)


class Grouped(Echo):
    @td.reward(weight=0)
    def group_size(self, traces):
        return [len(traces)] * len(traces)


class Endless(td.Taskset):
    def task(self, idx):
        return td.Task(prompt=str(idx))
