"""Tasksets whose reward depends on the system prompt."""

import treadle as td


class Shout(td.Taskset):
    def load(self):
        return [td.Task(system_prompt="Repeat it.", prompt=f"word{i}", answer=f"WORD{i}") for i in range(8)]

    @td.reward
    def exact(self, task, trace):
        return float(trace.last_reply == task.answer)


class Varied(Shout):
    def load(self):
        return [
            td.Task(prompt=[{"role": "system", "content": f"No. {i}"}, {"role": "user", "content": "a"}])
            for i in range(4)
        ]


class Deaf(Shout):
    class env(td.Env):
        class Config(td.EnvConfig):
            agent: td.AgentConfig = td.AgentConfig()

        async def run(self, task, agents):
            await agents.agent.run(td.Task(prompt=task.prompt))


def model(messages):
    word = messages[-1]["content"]
    return word.upper() if "capitals" in messages[0]["content"] else word
