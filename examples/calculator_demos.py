"""Writes demonstrations for calculator_sft.toml: an eval of a scripted model that always uses the calculator.

python examples/calculator_demos.py [DIR]
"""

import asyncio
import sys

import treadle as td


def demonstrator(messages):
    last = messages[-1]
    if last["role"] == "tool":
        return f"The answer is {last['content']}."
    expression = last["content"].removeprefix("What is ").removesuffix("?")
    return {"tool_calls": [{"function": {"name": "calculate", "arguments": {"expression": expression}}}]}


if __name__ == "__main__":
    folder = sys.argv[1] if len(sys.argv) > 1 else "outputs/calculator-demos"
    print(asyncio.run(td.evaluate("calculator", demonstrator, num_tasks=64, num_rollouts=1, output_dir=folder)))
