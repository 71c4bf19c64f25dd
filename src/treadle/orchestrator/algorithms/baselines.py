"""Algorithms that differ from GRPO only in what a reward is measured against."""

from statistics import fmean
from typing import Any

from treadle.core.episode import Episode
from treadle.orchestrator.algorithms.base import Algorithm
from treadle.orchestrator.algorithms.config import RAEConfig
from treadle.orchestrator.algorithms.grpo import ROUNDING_ERROR, centred, excess, rewards_of


class MaxRL(Algorithm):
    """Dividing by the mean reward gives rarely solved tasks more weight."""

    needs_group = True

    def on_group(self, episodes: list[Episode]) -> None:
        for traces in self.traces_by_agent(episodes).values():
            rewards = rewards_of(traces)
            mean = fmean(rewards)
            for trace, advantage in zip(traces, centred(rewards), strict=True):
                trace.baseline = mean
                self.set_advantage(trace, advantage / mean if mean > ROUNDING_ERROR else 0.0)


class RAE(Algorithm):
    """Role-conditioned advantages: each agent's baseline is a moving average of its rewards, which starts at 0."""

    Config = RAEConfig

    def __init__(self, config: RAEConfig) -> None:
        super().__init__(config)
        self.baselines: dict[str, float] = {}

    def on_group(self, episodes: list[Episode]) -> None:
        for agent, traces in self.traces_by_agent(episodes).items():
            for trace, reward in zip(traces, rewards_of(traces), strict=True):
                baseline = trace.baseline = self.baselines.get(agent, 0.0)
                self.set_advantage(trace, excess(reward, baseline))
                self.baselines[agent] = self.config.decay * baseline + (1 - self.config.decay) * reward

    def state_dict(self) -> dict[str, Any]:
        return {"baselines": dict(self.baselines)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.baselines = dict(state.get("baselines", {}))
