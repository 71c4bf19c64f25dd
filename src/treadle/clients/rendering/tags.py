"""The common text forms: reasoning in <think> tags, and tool calls as JSON in <tool_call> tags.

Treadle also teaches the second to models whose template has no form of its own.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from treadle.core.limits import check_nesting
from treadle.core.messages import Message, ToolSchema

_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|(?=<tool_call>)|\Z)", re.DOTALL)
_NAME = re.compile(r'"name"\s*:\s*"([^"]*)"')

_TOOL_GUIDE = """These tools are available, one on each line:
{tools}

To use one, write:
<tool_call>
{{"name": "the tool's name", "arguments": {{"parameter": "value"}}}}
</tool_call>
Its result comes back in <tool_response> tags."""


def read_reasoning(text: str, generation_prompt: str) -> Message:
    """The generation prompt may have opened the tag. A reply that never closes it is all reasoning."""
    if text.lstrip().startswith("<think>"):
        text = text.lstrip().removeprefix("<think>")
    elif not generation_prompt.rstrip().endswith("<think>"):
        return {"content": text}
    reasoning, _, content = text.partition("</think>")
    return {"content": content.lstrip("\n"), "reasoning_content": reasoning.strip("\n")}


def write_reasoning(reasoning: str, content: str) -> str:
    return f"<think>\n{reasoning}\n</think>\n\n{content}"


def read_calls(text: str) -> Message:
    calls = [read_call(block.strip()) for block in _CALL.findall(text)]
    return {"content": _CALL.sub("", text).strip(), "tool_calls": calls} if calls else {"content": text}


def read_call(block: str) -> dict[str, Any]:
    """What cannot be read becomes the arguments as it is, so that the model can be told what was wrong."""
    call = json_object(block)
    if call is not None and isinstance(call.get("name"), str):
        return {"function": {"name": call["name"], "arguments": call.get("arguments", call.get("parameters"))}}
    name = _NAME.search(block)
    return {"function": {"name": name[1] if name else "", "arguments": block}}


def json_object(text: Any) -> dict[str, Any] | None:
    try:
        value = json.loads(text) if isinstance(text, str) else text
        check_nesting(value)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def spell_out_tools(messages: Sequence[Message], tools: list[ToolSchema] | None, has_system: bool) -> list[Message]:
    """The same conversation with its tools, calls and results as plain text. Each content must be text already."""
    plain: list[Message] = []
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            # Results share one turn, since some templates insist that roles alternate.
            if index and messages[index - 1]["role"] == "tool":
                result = f"{plain.pop()['content']}\n{result}"
            plain.append({"role": "user", "content": result})
        else:
            parts = [message["content"], *(_write_call(call["function"]) for call in message.get("tool_calls", []))]
            kept = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append({**kept, "content": "\n".join(filter(None, parts))})
    if not tools:
        return plain
    guide = _TOOL_GUIDE.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    if plain[0]["role"] == "system":
        return [{**plain[0], "content": f"{plain[0]['content']}\n\n{guide}"}, *plain[1:]]
    if has_system:
        return [{"role": "system", "content": guide}, *plain]
    return [{**plain[0], "content": f"{guide}\n\n{plain[0]['content']}"}, *plain[1:]]


def _write_call(function: dict[str, Any]) -> str:
    call = json.dumps({"name": function["name"], "arguments": function["arguments"]}, ensure_ascii=False)
    return f"<tool_call>\n{call}\n</tool_call>"
