"""A two-agent verifiers v1 env on an endless taskset, written against verifiers alone."""

import itertools

import verifiers.v1 as vf
from v1_doubling import Doubling


class Endless(Doubling):
    INFINITE = True

    def load(self):
        return map(self.make, itertools.count(self.config.first))


class ReviewConfig(vf.EnvConfig):
    solver: vf.AgentConfig = vf.AgentConfig()
    critic: vf.AgentConfig = vf.AgentConfig()


class Review(vf.Env[ReviewConfig]):
    async def run(self, task, agents):
        async with agents.solver.interaction(task) as solver:
            draft = await solver.turn()
            review = await agents.critic.run(vf.Task(vf.TaskData(prompt=f"Review: {draft.last_reply!r}")))
            if not draft.terminated:
                await solver.turn(f"Critic: {review.last_reply}")

    async def finalize(self, task, episode):
        traces = {trace.agent.name: trace for trace in episode.traces}
        helped = traces["solver"].reward + len(traces["critic"].last_reply) / 100
        traces["critic"].record_reward("helped", helped, weight=0.5)


__all__ = ["Endless", "Review"]
