"""What a trace pays for being longer than its peers."""

from collections.abc import Sequence

from treadle.core.trace import Trace
from treadle.orchestrator.algorithms.config import LengthPenaltyConfig
from treadle.orchestrator.algorithms.inputs import input_nodes

_TOOL_TOKENS_METRIC = "_total_tool_response_tokens"


def length_penalties(traces: Sequence[Trace], mean_reward: float, config: LengthPenaltyConfig) -> list[float]:
    """Scaled by the size of the mean reward: a negative mean must not turn the penalty into a bonus."""
    terms = [
        _weighted_shares(config.output_tokens, [trace.completion_len for trace in traces]),
        _weighted_shares(config.input_tokens, [_input_tokens(trace) for trace in traces]),
        _weighted_shares(config.turns, [trace.num_turns for trace in traces]),
    ]
    return [abs(mean_reward) * sum(costs) for costs in zip(*terms, strict=True)]


def _weighted_shares(weight: float, costs: Sequence[float]) -> list[float]:
    most = max(costs)
    return [weight * cost / most if most else 0.0 for cost in costs]


def _input_tokens(trace: Trace) -> float:
    nodes = [trace.nodes[index] for index in input_nodes(trace)]
    tokens = sum(node.num_tokens for node in nodes)
    if any(node.message["role"] == "tool" for node in nodes):
        return tokens
    return tokens + sum(value for name, value in trace.metrics.items() if name.endswith(_TOOL_TOKENS_METRIC))
