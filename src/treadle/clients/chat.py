"""Replies from any OpenAI-compatible chat API."""

import logging
from collections.abc import Sequence
from typing import Any

import aiohttp
import msgspec

from treadle.clients.base import Client, Reply
from treadle.clients.config import Policy, SamplingConfig
from treadle.clients.errors import ContextLengthError, ModelError
from treadle.clients.history import add_history
from treadle.clients.http import Peer, base_url_of, read_key
from treadle.clients.replies import add_reply
from treadle.core.codec import from_outside_json
from treadle.core.messages import Message, ToolSchema, check_message
from treadle.core.node import Usage
from treadle.core.secrets import redact_json
from treadle.core.seeds import derive_seed
from treadle.core.trace import Trace

logger = logging.getLogger(__name__)

_SEED_LIMIT = 2**31  # Some endpoints refuse a larger one.


class _Function(msgspec.Struct):
    name: str | None = None


class _Call(msgspec.Struct):
    function: _Function | None = None


class _Written(msgspec.Struct):
    """Only to check the shape of a message, which is kept whole."""

    content: str | list[dict[str, Any]] | None = None
    refusal: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(msgspec.Struct):
    message: Message
    finish_reason: str | None = None

    def __post_init__(self) -> None:
        written = msgspec.convert(self.message, _Written)
        check_message({"role": "assistant", "content": written.content})


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Completion(msgspec.Struct):
    choices: list[_Choice]
    usage: _Usage | None = None


class ChatClient(Client):
    def __init__(self, session: aiohttp.ClientSession, policy: Policy) -> None:
        config = policy.client
        self.model = policy.model
        self._seq_len = policy.seq_len
        self._has_warned = False
        self._peer = Peer(session, base_url_of(config, policy.model), config, read_key(config), "application/json")

    async def reply(
        self,
        trace: Trace,
        messages: Sequence[Message],
        *,
        tools: list[ToolSchema] | None = None,
        sampling: SamplingConfig,
        seed: int | None = None,
    ) -> Reply | None:
        parent = add_history(trace, messages, tools)
        if self._seq_len is not None and _reported_length(trace, parent) >= self._seq_len:
            return None
        settings = {
            "tools": tools or None,
            "temperature": sampling.temperature,
            "max_completion_tokens": sampling.max_completion_tokens,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "seed": None if seed is None else derive_seed(seed, len(trace.nodes)) % _SEED_LIMIT,
            **sampling.extra_body,
        }
        try:
            choice, usage = await self._complete(messages, settings)
        except ContextLengthError as error:
            # With a max_tokens that the model has no room for, this is the fate of every episode.
            if not trace.num_turns and not self._has_warned:
                self._has_warned = True
                logger.warning("No room for a first reply, so such runs are scored as empty and truncated: %s", error)
            return None
        was_cut = choice.finish_reason == "length"
        temperature = settings["temperature"]
        return Reply(add_reply(trace, parent, choice.message, was_cut=was_cut, usage=usage, temperature=temperature))

    async def _complete(self, messages: Sequence[Message], settings: dict[str, Any]) -> tuple[_Choice, Usage | None]:
        body = {"model": self.model, "messages": messages} | {k: v for k, v in settings.items() if v is not None}
        answer = await self._peer.request("/chat/completions", msgspec.json.encode(body))
        try:
            completion = from_outside_json(redact_json(answer), _Completion)
            choice = completion.choices[0]
        except (ValueError, IndexError):
            raise ModelError(f"{self._peer.url} sent no chat completion, but: {self._peer.quote(answer)}") from None
        if choice.finish_reason in ("error", "abort"):
            raise ModelError(f"{self._peer.url} gave up part of the way through a reply ({choice.finish_reason})")
        usage = completion.usage
        return choice, Usage(usage.prompt_tokens or 0, usage.completion_tokens or 0) if usage else None


def _reported_length(trace: Trace, index: int | None) -> int:
    """The branch's tokens up to its last reply, which is all that is known without the model's tokenizer."""
    while index is not None:
        node = trace.nodes[index]
        if node.usage:
            return node.usage.prompt_tokens + node.usage.completion_tokens
        index = node.parent
    return 0
