"""A chat template as a function from messages to text, with what it leaves out filled in."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from treadle.clients.errors import ModelError
from treadle.clients.rendering import tags
from treadle.clients.rendering.image_tags import NO_IMAGES, ImageTags, has_tags, in_parts
from treadle.clients.rendering.locality import is_local
from treadle.clients.rendering.lookahead import is_answer, looks_for_answers
from treadle.clients.rendering.queries import query_test
from treadle.clients.rendering.tokenizer import TokenizerSpec
from treadle.clients.replies import encodable
from treadle.core.images import ImageError
from treadle.core.messages import Message, ToolSchema, text_of

# Made-up conversations show what a template does. Their words are in no template.
PROBE_QUESTION: Message = {"role": "user", "content": "probe_question"}
PROBE_ANSWER: Message = {"role": "assistant", "content": "probe_answer"}
PROBE_TOOL: ToolSchema = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "probe_description",
        "parameters": {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": []},
    },
}


def probe_call(arguments: Any) -> Message:
    call = {"id": "probe0000", "type": "function", "function": {"name": "probe_tool", "arguments": arguments}}
    return {"role": "assistant", "content": "", "tool_calls": [call]}


class TemplateError(ModelError):
    """The chat template refuses a conversation."""


class ChatTemplate:
    def __init__(self, spec: TokenizerSpec, variables: dict[str, Any], images: ImageTags | None = None) -> None:
        named = spec.chat_template if isinstance(spec.chat_template, dict) else {"default": spec.chat_template or ""}
        self._source = named.get("default", "")
        self._tool_source = named.get("tool_use", self._source)
        self._variables = {**spec.special_tokens, **variables}
        self._images = images
        self._takes_only_parts = False  # Some templates for images write nothing for plain text.
        if images and PROBE_QUESTION["content"] not in self._probe([PROBE_QUESTION]):
            self._takes_only_parts = True
        if PROBE_QUESTION["content"] not in self._render([PROBE_QUESTION], None, True):
            raise TemplateError("it has no chat template that shows a user's message; use an instruction-tuned model")

        called = self._probe([PROBE_QUESTION, probe_call({"x": "probe_value"})], [PROBE_TOOL])
        self.has_tools = "probe_description" in called and "probe_value" in called
        self._takes_raw_arguments = "probe_raw" in self._probe([PROBE_QUESTION, probe_call("probe_raw")], [PROBE_TOOL])
        self._has_system = "probe_rule" in self._probe([{"role": "system", "content": "probe_rule"}, PROBE_QUESTION])
        thought = self._probe([PROBE_QUESTION, {**PROBE_ANSWER, "reasoning_content": "probe_thought"}])
        self._inlines_reasoning = "probe_thought" not in thought and "think>" in self._source
        self.has_reasoning = "think>" in self._source or "reasoning_content" in self._source
        given = [name for name, value in self._variables.items() if value]
        self.is_local = is_local(self._source, given) and is_local(self._tool_source, given)
        # Without tools of its own, a template is given calls as text, and their results as a user's messages.
        may_have_boundary = self.has_tools and self._source == self._tool_source
        self._is_query = query_test(self._source, given) if may_have_boundary else None
        self.looks_for_answers = may_have_boundary and looks_for_answers(self._source, given)

    def text(self, messages: Sequence[Message], tools: list[ToolSchema] | None, add_generation_prompt: bool) -> str:
        if not messages:
            raise TemplateError("there is no message to reply to")
        try:
            prepared = [self._prepare(message) for message in messages]
            if not self.has_tools:
                prepared, tools = tags.spell_out_tools(prepared, tools, self._has_system), None
            text = self._render(prepared, tools, add_generation_prompt)
            return self._images.replace_markers(text, prepared) if self._images else text
        except ImageError as error:
            raise TemplateError(str(error)) from None

    def last_boundary(self, messages: Sequence[Message]) -> int | None:
        """The last query or answer, if the template looks far only to tell which side of that a message is on."""
        if self.looks_for_answers:
            return next((at for at in reversed(range(len(messages))) if is_answer(messages[at])), None)
        if self._is_query is None:
            return None
        for at in reversed(range(len(messages))):
            if messages[at]["role"] == "user":
                with _refusing():
                    if self._is_query(self._in_own_shape(self._prepare(messages[at]))):
                        return at
        return None

    def _prepare(self, message: Message) -> Message:
        """Templates want text for content and a mapping for arguments, and take an empty field for a full one."""
        prepared: Message = {key: value for key, value in message.items() if value}
        prepared["content"] = self._content(message)
        if message["role"] == "developer" and "developer" not in self._source:
            prepared["role"] = "system"
        if self._inlines_reasoning and "reasoning_content" in prepared:
            prepared["content"] = tags.write_reasoning(prepared.pop("reasoning_content"), prepared["content"])
        if "tool_calls" in prepared:
            prepared["tool_calls"] = [self._prepare_call(call) for call in prepared["tool_calls"]]
        return prepared

    def _content(self, message: Message) -> str:
        parts = message.get("content")
        if not isinstance(parts, list) or not (kinds := {part.get("type") for part in parts} - {"text"}):
            return text_of(message)
        if others := kinds - {"image_url"}:
            raise TemplateError(f"only text and image_url parts can be rendered as tokens, not type {others.pop()}")
        if self._images is None:
            raise TemplateError(NO_IMAGES)
        if message["role"] == "assistant":
            raise TemplateError("an assistant's message cannot have an image")
        return "".join(part["text"] if part["type"] == "text" else self._images.tag(part) for part in parts)

    def _prepare_call(self, call: dict[str, Any]) -> dict[str, Any]:
        raw = call["function"].get("arguments") or {}
        arguments: Any = tags.json_object(raw)
        if arguments is None:
            arguments = raw if self._takes_raw_arguments or not self.has_tools else {"arguments": raw}
        return {**call, "function": {**call["function"], "arguments": arguments}}

    def _probe(self, messages: list[Message], tools: list[ToolSchema] | None = None) -> str:
        try:
            return self._render(messages, tools, False)
        except TemplateError:
            return ""

    def _render(self, messages: list[Message], tools: list[ToolSchema] | None, add_generation_prompt: bool) -> str:
        messages = [self._in_own_shape(message) for message in messages]
        with _refusing():
            texts, _ = render_jinja_template(
                [messages],
                tools=tools or None,
                chat_template=self._tool_source if tools else self._source,
                add_generation_prompt=add_generation_prompt,
                **self._variables,
            )
        return encodable(texts[0])

    def _in_own_shape(self, message: Message) -> Message:
        if self._images and (self._takes_only_parts or has_tags(message["content"])):
            return {**message, "content": in_parts(message["content"])}
        return message


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except TemplateError:
        raise
    except ImageError as error:
        raise TemplateError(str(error)) from None
    except Exception as error:  # A template is a program, and may raise anything.
        raise TemplateError(f"the chat template refused the conversation: {error}") from None
