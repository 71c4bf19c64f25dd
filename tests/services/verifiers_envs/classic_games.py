"""Classic verifiers environments, written against verifiers alone. Rewards vary even for a random model."""

import os
from pathlib import Path

import verifiers as vf
from datasets import Dataset


def rows(first):
    return Dataset.from_list([{"question": f"Double {n}", "answer": str(2 * n)} for n in range(first, first + 3)])


def exact(completion, answer):
    return float(completion[-1].content == answer)


def length(completion):
    return sum(len(message.content or "") for message in completion) / 10


def shortest(completions) -> list[float]:
    sizes = [len(completion[-1].content) for completion in completions]
    return [float(size == min(sizes)) for size in sizes]


def unjudged(answer):
    if answer == "2":
        raise ConnectionError("the judge is down")
    return 1.0


def unjudged_group(answers) -> list[float]:
    return [unjudged(answer) for answer in answers]


def double(n: int) -> int:
    """Doubles a number.

    Args:
        n: The number.
    """
    return 2 * n


class Insist(vf.MultiTurnEnv):
    async def env_response(self, messages, state, **kwargs):
        state["doubts"] = state.get("doubts", 0) + 1
        return [vf.UserMessage(content=f"Sure? ({state['doubts']})")]


class Ranked(vf.Rubric):
    async def score_group(self, states):
        await super().score_group(states)
        for rank, state in enumerate(sorted(states, key=lambda state: state["reward"])):
            state["reward"] = rank


class Fragile(vf.SingleTurnEnv):
    """Its first task goes wrong in the way that `fault` names."""

    async def setup_state(self, state):
        if state["example_id"] == 0:
            if self.fault == "exit":
                os._exit(3)
            while self.fault == "spin":
                pass
            raise vf.InfraError("no box") if self.fault == "error" else KeyError("bug")

    @vf.teardown
    async def leave_a_note(self):
        if self.note:
            Path(self.note).write_text("torn down")


def load_environment(game="single", fault=None, note=None):
    def seq_len():
        return env.max_seq_len or 0

    def doubts(state):
        return state.get("doubts", 0)

    extra = {"group": [shortest], "unjudged": [unjudged], "unjudged-group": [unjudged_group]}
    funcs = [exact, length, seq_len, doubts, *extra.get(game, [])]
    rubric = (Ranked if game == "ranked" else vf.Rubric)(funcs=funcs, weights=[1, 0.3, 0, 0.1, 2][: len(funcs)])
    common = {"dataset": rows(10), "eval_dataset": rows(1), "system_prompt": "Be brief.", "rubric": rubric}
    if game == "multi":
        env = Insist(max_turns=3, **common)
    elif game == "tools":
        env = vf.ToolEnv(tools=[double], max_turns=3, **common)
    elif fault:
        env = Fragile(fault=fault, note=note, **common)
    else:
        env = vf.SingleTurnEnv(**common)
    return env
