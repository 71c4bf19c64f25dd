"""A classic verifiers environment as a taskset with its own env. A [legacy] block resolves to this."""

import secrets
from importlib.util import find_spec
from typing import Any

from treadle.core.task import Task
from treadle.core.trace import Failure, Trace
from treadle.envs.agents import Agents
from treadle.envs.conversation import Conversation
from treadle.envs.env import Env
from treadle.envs.hooks import reward
from treadle.envs.taskset import LazyTasks
from treadle.integrations.verifiers.config import BridgedEnvConfig, ClassicTasksetConfig
from treadle.integrations.verifiers.install import needs_venv
from treadle.integrations.verifiers.process import BridgedTaskset, BridgeProcess, record_stop_reason
from treadle.system.config import Table
from treadle.system.errors import require_extra

_RUN = "rollout_id"
"""The key in `trace.info` under which the bridge process knows the rollout."""


class ClassicEnv(Env):
    """Has verifiers roll out the task, and scores it at once unless the rubric compares a group."""

    Config = BridgedEnvConfig
    taskset: "ClassicTaskset"

    async def run(self, task: Task, agents: Agents) -> None:
        async with agents.agent.interaction(task) as run:
            with run.trace.timing.measure("generation"):
                await self._roll_out(task, run.conversation)
            if not run.trace.error and not self.taskset.is_group_scored:
                with run.trace.timing.measure("scoring"):
                    [value] = await self.taskset.score([run.trace])
                run.trace.add_reward("rubric", value)

    async def _roll_out(self, task: Task, conversation: Conversation) -> None:
        taskset, trace, timeout = self.taskset, conversation.trace, self.config.timeout
        run = trace.info[_RUN] = secrets.token_hex(16)
        attempts = self.config.retries.max_retries + 1
        async with taskset.proxy.route(run, conversation) as gateway:
            outcome = await taskset.process.call(
                "roll_out",
                idx=task.idx,
                system_prompt=taskset.config.system_prompt_override,
                run=run,
                base_url=taskset.proxy.base_url,
                model=conversation.model,
                # By then the rest of its group has finished, or never will.
                keep_seconds=timeout.episode and timeout.episode * attempts + timeout.hook,
            )
        trace.metrics.pop("program_tool_calls", None)  # The metrics are those of verifiers, which counts calls itself.
        if gateway.failure:
            raise gateway.failure
        if "error" in outcome:
            trace.fail(Failure(**outcome["error"], stage="generation"))
        else:
            record_stop_reason(trace, outcome)


class ClassicTaskset(BridgedTaskset):
    Config = ClassicTasksetConfig
    env = ClassicEnv

    def __init__(self, config: ClassicTasksetConfig) -> None:
        super().__init__(config)
        # The extra would downgrade an installed mcp, so then the bridge process advises a separate environment.
        if config.python is None and not needs_venv(config) and find_spec("mcp") is None:
            require_extra("legacy", "verifiers", "Without --legacy.python, a classic environment")
        keys = {"name", "args", "extra_env_kwargs", "split", "on_reward_error"}
        self.process = BridgeProcess("classic", config.model_dump(mode="json", include=keys), config)
        self.is_group_scored: bool = self.process.description["group_scored"]
        if not self.is_group_scored:
            vars(self)["rubric"] = None  # Without the hook, episodes need not wait for the rest of their group.

    def load(self) -> LazyTasks:
        rows = self.process.description["tasks"]
        return LazyTasks(len(rows), lambda idx: _task(rows[idx]))

    @reward
    async def rubric(self, traces: list[Trace]) -> list[float]:
        return await self.score(traces)

    async def score(self, traces: list[Trace]) -> list[float]:
        """Returns the rubric's weighted sum for each trace, and records each function's own value as a metric."""
        scores = await self.process.call("score", runs=[trace.info.pop(_RUN) for trace in traces])
        for trace, score in zip(traces, scores, strict=True):
            for name, value in score["metrics"].items():
                trace.add_metric(name, value)
        return [score["reward"] for score in scores]


def _task(row: Table) -> Task:
    prompt: Any = row["prompt"]
    if isinstance(prompt, list):  # A dataset gives every message the keys of all, as nulls.
        prompt = [{key: value for key, value in message.items() if value is not None} for message in prompt]
    info = row["info"] or {}
    return Task(prompt=prompt, answer=row["answer"], info=info if isinstance(info, dict) else {"info": info})
