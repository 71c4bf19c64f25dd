"""Finds a conversation in a trace's tree, so that each message is stored once."""

import json
import operator
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from treadle.core.messages import Message, ToolSchema, text_of
from treadle.core.node import Node
from treadle.core.trace import Trace
from treadle.rendering.tags import reasoning_of

_NO_CONTENT = {"content": None}


class _Exchange(NamedTuple):
    messages: list[Message]
    tools: list[ToolSchema] | None
    reply: Node


def add_history(trace: Trace, messages: Sequence[Message], tools: list[ToolSchema] | None) -> int | None:
    """Adds, without tokens, the messages that the trace lacks. Returns the last message's node."""
    path = match_history(trace, messages, tools)
    parent = path[-1] if path else None
    for message in messages[len(path) :]:
        parent = trace.add_node(new_node(parent, message, tools))
    return parent


def new_node(parent: int | None, message: Message, tools: list[ToolSchema] | None) -> Node:
    return Node(parent=parent, message=message, tools=tools if tools and parent is None else None)


def match_history(trace: Trace, messages: Sequence[Message], tools: list[ToolSchema] | None) -> list[int]:
    """Returns the nodes of the longest prefix of `messages` that the trace holds.

    Equal replies may have different tokens, so a tie goes to the very same dicts or call ids, then to a sampled reply
    over a fork's copy of it, and then to the newest node.
    """
    nodes = trace.nodes
    if not nodes:
        return []

    def opens(root: int) -> bool:
        return (nodes[root].tools or None) == (tools or None)

    newest = trace.path_to(len(nodes) - 1)
    if opens(newest[0]):
        stored = [nodes[index].message for index in newest]
        if len(stored) <= len(messages) and all(map(operator.is_, stored, messages)):
            return newest
        if len(newest) == len(nodes):  # Without a fork there is no tie.
            return newest[: len(list(takewhile(bool, map(same_message, stored, messages))))]

    children = defaultdict(list)
    for index, node in enumerate(nodes):
        if node.parent is not None or opens(index):
            children[node.parent].append(index)
    identical: dict[int | None, int] = {None: 0}  # For each path still matching, the sum of its identity scores.
    for message in messages:
        deeper = [
            child for parent in identical for child in children[parent] if same_message(nodes[child].message, message)
        ]
        if not deeper:
            break
        is_tied = len(deeper) > 1
        identical = {
            child: identical[nodes[child].parent] + _identity_score(nodes[child].message, message) if is_tied else 0
            for child in deeper
        }

    def rank(index: int | None) -> tuple[int, bool, int | None]:
        return identical[index], index is not None and nodes[index].is_reply, index

    return trace.path_to(max(identical, key=rank))


def with_calls_as_written(trace: Trace, messages: Sequence[Message], start: int = 0) -> list[Message]:
    """Returns a program's messages from `start` on, with each tool call as the model wrote it, going by its id.

    Programs fill in defaults, trim strings and rename tools before they send a call back, and trim the text beside it.
    """
    restored = list(messages[start:])
    wanted = {call["id"] for message in restored for call in message.get("tool_calls") or ()}
    held: defaultdict[str, list[tuple[int, dict[str, Any]]]] = defaultdict(list)
    for index, node in enumerate(trace.nodes if wanted else ()):
        for call in node.message.get("tool_calls") or ():
            if call.get("id") in wanted:
                held[call["id"]].append((index, call))

    def original(call: dict[str, Any], position: int) -> tuple[Message | None, dict[str, Any]]:
        namesakes = held[call["id"]]
        found = [each for each in namesakes if trace.nodes[each[0]].is_reply]
        if len(found) > 1:  # Some endpoints number the calls of each reply from 0.
            found = [each for each in found if len(trace.path_to(each[0])) == position + 1]
        if len(found) != 1:
            return None, call
        [(index, written)] = found
        if any(other is not written and _same_call(other, call) for _, other in namesakes):
            return (trace.nodes[index].message if _same_call(written, call) else None), call
        return trace.nodes[index].message, {**call, "function": written["function"]}

    for at, message in enumerate(restored):
        if message.get("tool_calls"):
            replies, calls = zip(*(original(call, start + at) for call in message["tool_calls"]), strict=True)
            restored[at] = {**message, "tool_calls": list(calls)}
            if replies[0] and text_of(replies[0]).strip() == text_of(message).strip():
                restored[at]["content"] = replies[0]["content"]
    return restored


class ProgramHistory:
    """Finds a program's requests in a trace. One that goes on from the last reply is read only from there."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._last: _Exchange | None = None

    def as_recorded(self, messages: list[Message], tools: list[ToolSchema] | None) -> list[Message]:
        """Puts the trace's own messages in the place of the program's copies, which may have lost their reasoning."""
        if continued := self._continued(messages, tools):
            return continued
        messages = with_calls_as_written(self._trace, messages)
        known = [self._trace.nodes[index].message for index in match_history(self._trace, messages, tools)]
        return known + messages[len(known) :]

    def note_reply(self, messages: list[Message], tools: list[ToolSchema] | None, reply: Node) -> None:
        """Remembers the reply to `messages`, which are as the program sent them."""
        self._last = _Exchange(messages, tools, reply)

    def _continued(self, messages: list[Message], tools: list[ToolSchema] | None) -> list[Message] | None:
        last, nodes = self._last, self._trace.nodes
        if last is None or last.reply is not nodes[-1] or tools != last.tools:
            return None
        count, parent = len(last.messages), last.reply.parent
        has_rival = any(node.parent == parent for node in nodes[parent:-1])  # As after two equal requests.
        if has_rival or len(messages) <= count or messages[:count] != last.messages:
            return None
        reply, (sent_back, *added) = last.reply.message, messages[count:]
        is_intact = reply.get("tool_calls") == sent_back.get("tool_calls") and same_message(reply, sent_back)
        if not is_intact or any(message.get("tool_calls") for message in added):  # This searches the whole trace.
            sent_back, *added = with_calls_as_written(self._trace, messages, count)
        return self._trace.messages + added if same_message(reply, sent_back) else None


def same_message(stored: Message, given: Message) -> bool:
    """Compares two messages, ignoring what client libraries change: empty fields, JSON layout, omitted reasoning."""
    if stored is given or stored == given:
        return True
    if not stored.get("content") and not given.get("content") and stored | _NO_CONTENT == given | _NO_CONTENT:
        return True  # The usual fate of a call, which a program sends back on every turn.
    reasoning = reasoning_of(given)
    if _meaning(stored) != _meaning(given) or (reasoning and reasoning != reasoning_of(stored)):
        return False
    stored_calls, given_calls = stored.get("tool_calls") or [], given.get("tool_calls") or []
    return len(stored_calls) == len(given_calls) and all(map(_same_call, stored_calls, given_calls))


def _same_call(stored: dict[str, Any], given: dict[str, Any]) -> bool:
    if stored["function"]["name"] != given["function"]["name"]:
        return False
    ours, theirs = stored["function"].get("arguments"), given["function"].get("arguments")
    # A program sends every call back on every turn, mostly as it got it, and then there is nothing to parse.
    return (isinstance(ours, str) and ours == theirs) or bool(_canonical_json(ours) == _canonical_json(theirs))


def _identity_score(stored: Message, given: Message) -> int:
    """Scores an equal message: a point for being the same dict, and one for having the same call ids."""
    stored_ids, given_ids = ([call.get("id") for call in one.get("tool_calls") or []] for one in (stored, given))
    return (stored is given) + (stored_ids == given_ids)


def _meaning(message: Message) -> tuple[Any, ...]:
    content = message.get("content")
    has_media = isinstance(content, list) and any(part.get("type") != "text" for part in content)
    text = text_of(message)
    return (
        message["role"],
        content if has_media else "" if message["role"] == "assistant" and text.isspace() else text,
        message.get("name") or None,
        message.get("tool_call_id"),
    )


def _canonical_json(arguments: Any) -> Any:
    try:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return json.dumps(json.loads(text or "{}", parse_float=_number), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments


def _number(text: str) -> float:
    """Parses a float, as an int if it is whole, since JavaScript writes 1.0 back as 1."""
    value = float(text)
    return int(value) if value.is_integer() else value
