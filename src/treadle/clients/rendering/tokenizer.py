"""A model's tokenizer, as transformers would run it, without the weight of transformers' classes."""

import hashlib
import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
import tokenizers

from treadle.core.codec import Ints

_CONTEXT_CHARACTERS = 64  # Longer than any control token.


class TokenizerSpec(msgspec.Struct):
    """What a loaded transformers tokenizer comes down to."""

    backend: str
    """The `tokenizers` pipeline, as JSON."""
    chat_template: str | dict[str, str] | None
    response_template: dict[str, Any] | None
    special_tokens: dict[str, Any]

    @classmethod
    def of(cls, tokenizer: Any) -> "TokenizerSpec":
        return cls(
            tokenizer.backend_tokenizer.to_str(),
            tokenizer.chat_template,
            getattr(tokenizer, "response_template", None),
            dict(tokenizer.special_tokens_map),
        )


class Tokenizer:
    """Adds and hides no special token: those are the template's business. Names are as `renderers` expects."""

    def __init__(self, name: str, spec: TokenizerSpec) -> None:
        self.name_or_path = name
        self._backend = tokenizers.Tokenizer.from_str(spec.backend)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.post_processor = tokenizers.processors.Sequence([])  # It would trim spaces off the offsets.
        self.eos_token_id = self.convert_tokens_to_ids(spec.special_tokens.get("eos_token", ""))
        self.unk_token_id = self.convert_tokens_to_ids(spec.special_tokens.get("unk_token", ""))

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return list(self._backend.encode(text, add_special_tokens=False).ids)

    def decode(self, token_ids: Sequence[int] | Ints, skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(np.asarray(token_ids).tolist(), skip_special_tokens=skip_special_tokens))

    def convert_tokens_to_ids(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def encode_pieces(self, text: str, starts: Sequence[int]) -> list[Ints]:
        """Encodes `text` from `starts[0]` on in one pass. A token goes to the piece in which it starts."""
        # Some tokenizers put a space before a text's first word, so the first piece is encoded in its context.
        for origin in (max(0, starts[0] - _CONTEXT_CHARACTERS), starts[0]):
            encoding = self._backend.encode(text[origin:], add_special_tokens=False)
            spans = np.array(encoding.offsets, np.int64).reshape(-1, 2) + origin
            if not ((spans[:, 0] < starts[0]) & (spans[:, 1] > starts[0])).any():
                break
        return np.split(np.array(encoding.ids, np.int32), np.searchsorted(spans[:, 0], starts))[1:]

    @cached_property
    def added_tokens(self) -> dict[int, str]:
        return {index: token.content for index, token in self._backend.get_added_tokens_decoder().items()}

    @cached_property
    def vocabulary_hash(self) -> str:
        """Equal for two tokenizers exactly when each id stands for the same token."""
        vocabulary = json.dumps(self._backend.get_vocab(with_added_tokens=True), sort_keys=True)
        return hashlib.blake2b(vocabulary.encode(), digest_size=8).hexdigest()
