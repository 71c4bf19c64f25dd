"""Gives tokens to a trace that was written through a chat API."""

from dataclasses import replace

import msgspec
import numpy as np

from treadle.clients.history import add_history
from treadle.clients.rendering.excerpts import excerpt
from treadle.clients.rendering.layout import lay_out, set_tokens
from treadle.clients.rendering.renderer import Renderer
from treadle.clients.rendering.template import PROBE_QUESTION, TemplateError
from treadle.core.codec import Ints
from treadle.core.messages import Message, ToolSchema
from treadle.core.node import Node
from treadle.core.trace import Trace


def tokenize_trace(renderer: Renderer, trace: Trace) -> Trace:
    """A copy of `trace` as if this renderer's model had sampled each reply, with logprobs of 0."""
    tokenized = msgspec.structs.replace(trace, nodes=[])
    leaves = set(trace.leaves)
    for index, node in enumerate(trace.nodes):
        if node.is_reply or index in leaves:
            path = [trace.nodes[at] for at in trace.path_to(index)]
            messages, tools = [step.message for step in path], path[0].tools
            if node.is_reply:
                _add_reply(renderer, tokenized, messages[:-1], node, tools)
            else:
                add_history(tokenized, messages, tools)
    return tokenized


def _add_reply(
    renderer: Renderer, trace: Trace, history: list[Message], reply: Node, tools: list[ToolSchema] | None
) -> None:
    layout = lay_out(renderer, trace, history, tools)
    history = excerpt(renderer.template, history, len(history))
    header = renderer.tokenizer.decode(layout.generation_prompt)
    text, start, end_token, unused = _split(renderer, history, reply.message, tools, header)
    if unused:
        header = header.removesuffix(unused)
        layout = replace(layout, generation_prompt=np.array(renderer.tokenizer.encode(header), np.int32))
    node = Node(
        parent=layout.add_to(trace, tools), message=reply.message, finish_reason=reply.finish_reason, usage=reply.usage
    )
    set_tokens(node, layout.generation_prompt, _reply_ids(renderer, text, start, end_token, reply))
    trace.add_node(node)


def _split(
    renderer: Renderer, history: list[Message], reply: Message, tools: list[ToolSchema] | None, header: str
) -> tuple[str, int, str, str]:
    """As `split_reply`, and then what `header` opens that this reply does not have, such as reasoning."""
    # gpt-oss rewrites the history once an answer follows it, which hides where that answer starts.
    for context in (history, [PROBE_QUESTION]):
        text, start, end_token = renderer.split_reply(context, reply, tools)
        unused = renderer.template.text(context, tools, True)[start:]
        if header.endswith(unused) and (
            context is history or text[start:] + end_token in renderer.template.text([*history, reply], tools, False)
        ):
            return text, start, end_token, unused
    raise TemplateError("the chat template rewrites what comes before a reply, so the reply's tokens cannot be found")


def _reply_ids(renderer: Renderer, text: str, start: int, end_token: str, reply: Node) -> Ints:
    """A reply that was cut gets no end token, or the model would learn to stop in the middle."""
    if reply.finish_reason != "length":
        text += end_token or renderer.tokenizer.decode(renderer.end_token_ids[:1])
    return renderer.tokenizer.encode_pieces(text, [start])[0]
