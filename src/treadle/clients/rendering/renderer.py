"""One model's way of writing messages as tokens, and of reading its own replies."""

import os.path
import re
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from treadle.clients.config import RendererConfig
from treadle.clients.errors import FatalModelError
from treadle.clients.rendering import tags
from treadle.clients.rendering.image_formats import ImageFormat
from treadle.clients.rendering.image_tags import ImageTags, has_tags
from treadle.clients.rendering.parsing import choose_parser
from treadle.clients.rendering.template import (
    PROBE_ANSWER,
    PROBE_QUESTION,
    PROBE_TOOL,
    ChatTemplate,
    TemplateError,
    probe_call,
)
from treadle.clients.rendering.tokenizer import Tokenizer, TokenizerSpec
from treadle.core.codec import Ints
from treadle.core.errors import UsageError
from treadle.core.images import ImageError, Images, ImageSpan, images_at
from treadle.core.messages import Message, ToolSchema


class Renderer:
    def __init__(
        self,
        model: str,
        spec: TokenizerSpec,
        config: RendererConfig,
        end_ids: Iterable[int] = (),
        image_format: ImageFormat | None = None,
    ) -> None:
        self.tokenizer = Tokenizer(model, spec)
        self._images = ImageTags(image_format, config.image_detail) if image_format else None
        try:
            self.template = ChatTemplate(spec, config.template_kwargs, self._images)
            ends = {*end_ids, self.tokenizer.eos_token_id, self._closing_token()}
        except TemplateError as error:
            raise UsageError(f"cannot render messages for {model}: {error}") from None
        self.end_token_ids = sorted(end for end in ends if end is not None)
        """Each ends a reply: the model's own, and the one with which the template closes a turn."""
        end_texts = filter(None, (self.tokenizer.decode([end]) for end in self.end_token_ids))
        self.end_pattern = re.compile("|".join(map(re.escape, end_texts)) or "(?!)")
        self._parse = choose_parser(config.name, self.tokenizer, self.template, spec.response_template)

    @property
    def vocabulary_hash(self) -> str:
        return self.tokenizer.vocabulary_hash

    def render(
        self, messages: Sequence[Message], tools: list[ToolSchema] | None = None, add_generation_prompt: bool = False
    ) -> Ints:
        """A whole conversation, from its text. Replies that were sampled go through `lay_out` instead."""
        return self.render_with_images(messages, tools, add_generation_prompt)[0]

    def render_with_images(
        self, messages: Sequence[Message], tools: list[ToolSchema] | None = None, add_generation_prompt: bool = False
    ) -> tuple[Ints, Images | None]:
        text = self.template.text(messages, tools, add_generation_prompt)
        if not has_tags(text):
            return np.array(self.tokenizer.encode(text), np.int32), None
        [token_ids], spans = self.encode_pieces(text, [0])
        return token_ids, images_at(spans, messages)

    def encode_pieces(self, text: str, starts: Sequence[int]) -> tuple[list[Ints], list[ImageSpan]]:
        """The template's text from `starts[0]` on, in pieces, and its images, counted from the first piece's start."""
        if self._images is None or not has_tags(text[starts[0] :]):
            return self.tokenizer.encode_pieces(text, starts), []
        try:
            return self._images.encode(self.tokenizer, text, starts)
        except ImageError as error:
            raise TemplateError(str(error)) from None

    def parse(self, generation_prompt: Ints, sampled: Ints, tools: list[ToolSchema] | None = None) -> Message:
        """The message that the sampled ids spell. A call that cannot be read has its raw text for arguments."""
        if len(sampled) and sampled[-1] in self.end_token_ids:
            sampled = sampled[:-1]
        message = {"role": "assistant", **self._parse(generation_prompt, sampled, tools)}
        if tools and not self.template.has_tools and not message.get("tool_calls"):
            message |= tags.read_calls(message["content"])
        return message

    def require_tool_calls(self) -> None:
        """Refuses a model whose calls would all be misread, which would look like a model that cannot learn."""
        if not self._reads_own_calls:
            raise FatalModelError(
                f"{self.tokenizer.name_or_path} writes tool calls in a form that this renderer cannot read. "
                "Set renderer.name to the model's family, or give its tokenizer a response_template."
            )

    def split_reply(
        self, history: Sequence[Message], reply: Message, tools: list[ToolSchema] | None
    ) -> tuple[str, int, str]:
        """How the template writes a newest reply: the text up to its end token, where it starts, and that token."""
        prompt = self.template.text(history, tools, True)
        text = self.template.text([*history, reply], tools, False)
        start = len(prompt) if text.startswith(prompt) else len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
        spelled = len(self.end_pattern.findall(str(reply)))  # A reply may spell an end token in plain characters.
        if ends := list(self.end_pattern.finditer(text, start)):
            end = ends[min(spelled, len(ends) - 1)]
            return text[: end.start()], start, end[0]
        return text[:start] + text[start:].rstrip(), start, ""

    def _closing_token(self) -> int | None:
        after = self.template.text([PROBE_QUESTION, PROBE_ANSWER], None, False).partition(PROBE_ANSWER["content"])[2]
        added = self.tokenizer.added_tokens
        closers = [index for index, token in added.items() if token.strip() and after.lstrip().startswith(token)]
        return max(closers, key=lambda index: len(added[index]), default=None)

    @cached_property
    def _reads_own_calls(self) -> bool:
        text, start, _ = self.split_reply([PROBE_QUESTION], probe_call({"x": "probe_value"}), [PROBE_TOOL])
        header, reply = self.tokenizer.encode_pieces(text, [0, start])
        calls = self.parse(header, reply, [PROBE_TOOL]).get("tool_calls") or []
        return [tags.json_object(call["function"].get("arguments")) for call in calls] == [{"x": "probe_value"}]
