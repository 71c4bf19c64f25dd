"""The numbers of an eval, kept as running sums so that memory does not grow with the run."""

import math
from collections import Counter, defaultdict
from copy import deepcopy
from dataclasses import dataclass, field

from treadle.core.episode import Episode
from treadle.core.trace import Failure, Trace, reaches
from treadle.monitor.intervals import t_95
from treadle.monitor.records import Row


def pass_at_k(attempts: int, passes: int, k: int) -> float:
    """The chance that `k` of the attempts, drawn without replacement, include a pass."""
    return 1 - math.comb(attempts - passes, k) / math.comb(attempts, k)


@dataclass
class Mean:
    count: int = 0
    total: float = 0.0

    def add(self, value: float) -> None:
        self.count += 1
        self.total += value

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


@dataclass
class _TaskScores:
    episodes: int = 0
    passes: int = 0
    reward: Mean = field(default_factory=Mean)


class _OverTasks:
    """Statistics whose unit is the task, since episodes of one task are not independent."""

    def __init__(self, num_rollouts: int) -> None:
        self.count = 0
        powers_of_two = (2**power for power in range(num_rollouts.bit_length()))
        self.pass_at = {k: Mean() for k in (*powers_of_two, num_rollouts)}
        # Each task's mean reward, weighted by the square of its number of scored episodes (West's update).
        self._weight = 0
        self._centre = 0.0
        self._spread = 0.0

    def add(self, task: _TaskScores) -> None:
        scored, mean = task.reward.count, task.reward.value
        if mean is None:
            return
        self.count += 1
        self._weight += scored**2
        gap = mean - self._centre
        self._centre += gap * (scored**2 / self._weight)
        self._spread += scored**2 * gap * (mean - self._centre)
        for k, chance in self.pass_at.items():
            if k <= scored:
                chance.add(pass_at_k(scored, task.passes, k))

    def interval(self, reward: Mean) -> list[float] | None:
        """From the standard error clustered by task. With equal groups it is the t interval of the task means."""
        if reward.value is None or self.count < 2:
            return None
        squares = self._spread + self._weight * (self._centre - reward.value) ** 2
        margin = t_95(self.count - 1) * math.sqrt(squares * self.count / (self.count - 1)) / reward.count
        return [reward.value - margin, reward.value + margin]


class _AgentScores:
    def __init__(self) -> None:
        self._traces = 0
        self._reward = Mean()
        self._turns = Mean()
        self._rewards: defaultdict[str, Mean] = defaultdict(Mean)
        self._metrics: defaultdict[str, Mean] = defaultdict(Mean)

    def add(self, trace: Trace) -> None:
        self._traces += 1
        self._turns.add(trace.num_turns)
        if trace.rewards and trace.reward is not None:
            self._reward.add(trace.reward)
        for name, value in trace.rewards.items():
            self._rewards[name].add(value)
        for name, value in trace.metrics.items():
            self._metrics[name].add(value)

    def summary(self) -> Row:
        return {
            "traces": self._traces,
            "reward": self._reward.value,
            "turns": self._turns.value,
            "rewards": {name: mean.value for name, mean in sorted(self._rewards.items())},
            "metrics": {name: mean.value for name, mean in sorted(self._metrics.items())},
        }


class Tally:
    """A failed episode counts toward errors and tokens, and toward nothing else."""

    def __init__(self, num_rollouts: int, pass_threshold: float) -> None:
        self.episodes = 0
        self.errors: Counter[str] = Counter()
        self.first_failures: dict[str, Failure] = {}
        """The first failure of each type."""
        self._num_rollouts = num_rollouts
        self._pass_threshold = pass_threshold
        self._reward = Mean()
        self._truncated = 0
        self._tokens = {"prompt": 0, "completion": 0}
        self._agents: defaultdict[str, _AgentScores] = defaultdict(_AgentScores)
        self._open_tasks: defaultdict[int, _TaskScores] = defaultdict(_TaskScores)
        self._finished_tasks = _OverTasks(num_rollouts)

    def add(self, episode: Episode) -> None:
        self.episodes += 1
        self._count_tokens(episode)
        task = self._open_tasks[episode.task_idx]
        task.episodes += 1
        if failure := episode.failure:
            self.errors[failure.type] += 1
            self.first_failures.setdefault(failure.type, failure)
        elif (reward := episode.reward) is not None:
            self._reward.add(reward)
            task.reward.add(reward)
            task.passes += reaches(reward, self._pass_threshold)
            self._truncated += any(trace.is_truncated for trace in episode.traces)
            for trace in episode.traces:
                self._agents[trace.agent].add(trace)
        if task.episodes == self._num_rollouts:
            self._finished_tasks.add(self._open_tasks.pop(episode.task_idx))

    @property
    def is_unrewarded(self) -> bool:
        """Episodes were scored, and no trace of theirs was given any reward."""
        return bool(self._agents) and all(agent.summary()["reward"] is None for agent in self._agents.values())

    def summary(self) -> Row:
        tasks = deepcopy(self._finished_tasks)
        for task in self._open_tasks.values():
            tasks.add(task)
        return {
            "episodes": self.episodes,
            "errors": self.errors.total(),
            "reward": self._reward.value,
            "reward_interval": tasks.interval(self._reward),
            "tasks": tasks.count,
            "pass_threshold": self._pass_threshold,
            "pass_at_k": {str(k): chance.value for k, chance in tasks.pass_at.items() if chance.count},
            "truncated": self._truncated,
            "agents": {name: agent.summary() for name, agent in sorted(self._agents.items())},
            "errors_by_type": dict(self.errors.most_common()),
            "error_examples": {kind: failure.message for kind, failure in self.first_failures.items()},
            "tokens": dict(self._tokens),
        }

    def _count_tokens(self, episode: Episode) -> None:
        for trace in episode.traces:
            for node in trace.nodes:
                if node.usage:
                    self._tokens["prompt"] += node.usage.prompt_tokens
                    self._tokens["completion"] += node.usage.completion_tokens
