"""Finds the messages that a model was given, without the copies that forks make of them."""

import json

from treadle.core.node import Node
from treadle.core.trace import Trace


def input_nodes(trace: Trace) -> list[int]:
    """The nodes with tokens that are not the assistant's, each where it first appears.

    A message is a copy when another branch already holds it as often. So a tool that really gives the same answer
    twice in one conversation counts twice.
    """
    contents = [_content(node) for node in trace.nodes]
    seen: set[tuple[str, int]] = set()
    found = []
    for index, node in enumerate(trace.nodes):
        if node.message["role"] == "assistant" or not node.num_tokens:
            continue
        occurrence = contents[index], sum(contents[above] == contents[index] for above in trace.path_to(node.parent))
        if occurrence not in seen:
            seen.add(occurrence)
            found.append(index)
    return found


def observations(trace: Trace) -> list[Node]:
    """The inputs that answer the model. The prompt is not one, nor is what opens a rewritten history."""
    first_reply = next((index for index, node in enumerate(trace.nodes) if node.is_reply), len(trace.nodes))
    return [
        trace.nodes[index]
        for index in input_nodes(trace)
        if index > first_reply and any(trace.nodes[i].message["role"] == "assistant" for i in trace.path_to(index))
    ]


def _content(node: Node) -> str:
    return json.dumps([node.message.get(key) for key in ("role", "tool_call_id", "content")], sort_keys=True)
