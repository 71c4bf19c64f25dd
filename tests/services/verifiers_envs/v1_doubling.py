"""A verifiers v1 taskset, written against verifiers alone."""

import verifiers.v1 as vf


class DoublingData(vf.TaskData):
    answer: str


class DoublingTask(vf.Task[DoublingData]):
    @vf.reward
    async def exact(self, trace) -> float:
        return float(trace.last_reply == self.data.answer)

    @vf.reward(weight=0.3)
    async def length(self, trace) -> float:
        return len(trace.last_reply) / 10

    @vf.metric
    async def turns(self, trace) -> float:
        return trace.num_turns


class DoublingConfig(vf.TasksetConfig):
    first: int = 1


class Doubling(vf.Taskset[DoublingTask, DoublingConfig]):
    def load(self):
        for n in range(self.config.first, self.config.first + 2):
            yield self.make(n)

    def make(self, n):
        data = DoublingData(prompt=f"Double {n}", system_prompt="Be brief.", answer=str(2 * n))
        return DoublingTask(data, self.config.task)


__all__ = ["Doubling"]
