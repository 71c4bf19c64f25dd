"""W6: a classic verifiers environment, which `vf-eval verifiers_env` imports."""

import json
from pathlib import Path

import verifiers as vf
from datasets import Dataset


# verifiers awaits an async reward in place, which is its fastest kind.
async def exact(completion, answer, **_):
    return float(completion[-1]["content"].strip() == answer)


def load_environment(path: str) -> vf.Environment:
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    dataset = Dataset.from_list([{"question": row["prompt"], "answer": row["answer"]} for row in rows])
    return vf.SingleTurnEnv(eval_dataset=dataset, rubric=vf.Rubric(funcs=[exact]))
