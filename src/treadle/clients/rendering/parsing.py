"""Reads sampled ids as a message. Each parser takes the generation prompt and the reply without its end token."""

from collections.abc import Callable
from functools import partial
from typing import Any

from treadle.clients.rendering import tags
from treadle.clients.rendering.template import ChatTemplate
from treadle.clients.rendering.tokenizer import Tokenizer
from treadle.core.codec import Ints
from treadle.core.config import suggest
from treadle.core.errors import UsageError, require_extra
from treadle.core.messages import Message, ToolSchema

Parser = Callable[[Ints, Ints, list[ToolSchema] | None], Message]


def choose_parser(
    name: str, tokenizer: Tokenizer, template: ChatTemplate, response_template: dict[str, Any] | None
) -> Parser:
    if name == "auto":
        # A template without tools is given the tag form, so there is no need to pay for importing the families.
        name = _family_of(tokenizer.name_or_path) if template.has_tools else "template"
    if name != "template":
        return partial(_parse_by_family, _load_family(name, tokenizer))
    if response_template:
        return partial(_parse_by_response_template, tokenizer, response_template)
    return partial(_parse_tags, tokenizer, template.has_reasoning)


def _family_of(model: str) -> str:
    require_extra("tokens", "renderers", "Reading tool calls")
    from renderers.base import MODEL_RENDERER_MAP

    return str(MODEL_RENDERER_MAP.get(model, "template"))


def _load_family(name: str, tokenizer: Tokenizer) -> Any:
    require_extra("tokens", "renderers", "Reading tool calls")
    from renderers import config_from_name, create_renderer
    from renderers.base import MODEL_RENDERER_MAP

    known = {"auto", "template", *MODEL_RENDERER_MAP.values()}
    if name not in known:
        raise UsageError(f"no renderer is called {name!r}. {suggest(name, list(known))}")
    try:
        return create_renderer(tokenizer, config_from_name(name))
    except (AssertionError, ValueError, TypeError) as error:
        raise UsageError(f"the renderer {name} does not fit {tokenizer.name_or_path}: {error}") from None


def _parse_by_family(family: Any, header: Ints, reply: Ints, tools: list[ToolSchema] | None) -> Message:
    parsed = family.parse_response(reply.tolist(), tools=tools, prompt_ids=header.tolist())
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}
        if call.status in ("ok", "unknown_tool")
        else _broken_call(call.name, call.raw)
        for call in parsed.tool_calls
    ]
    return {"content": parsed.content, "reasoning_content": parsed.reasoning_content, "tool_calls": calls}


def _broken_call(name: str | None, raw: str) -> dict[str, Any]:
    return {"function": {"name": name, "arguments": raw}} if name else tags.read_call(raw)


def _parse_by_response_template(
    tokenizer: Tokenizer, response_template: dict[str, Any], header: Ints, reply: Ints, tools: list[ToolSchema] | None
) -> Message:
    from transformers.utils.chat_parsing import parse_response

    text = tokenizer.decode(reply)
    try:
        parsed = parse_response(text, response_template, prefix=tokenizer.decode(header), tools=tools)
    except (ValueError, KeyError, TypeError):
        return {"content": "", "tool_calls": [tags.read_call(text)]} if tools else {"content": text}
    calls = [call.get("function", call) if isinstance(call, dict) else call for call in parsed.get("tool_calls") or []]
    return {
        "content": parsed.get("content") or "",
        "reasoning_content": parsed.get("reasoning_content") or parsed.get("thinking") or parsed.get("reasoning"),
        "tool_calls": [{"function": call} if _is_named(call) else tags.read_call(text) for call in calls],
    }


def _is_named(call: Any) -> bool:
    return isinstance(call, dict) and isinstance(call.get("name"), str)


def _parse_tags(
    tokenizer: Tokenizer, has_reasoning: bool, header: Ints, reply: Ints, tools: list[ToolSchema] | None
) -> Message:
    """To a model whose template knows no reasoning, <think> is just text. So is a call when no tool is offered."""
    text = tokenizer.decode(reply)
    message = tags.read_reasoning(text, tokenizer.decode(header)) if has_reasoning else {"content": text}
    return message | tags.read_calls(message["content"]) if tools else message
