"""Encodes and decodes as transformers would, and keeps text that spells a control token apart from that token.

Such text gets `ESCAPE` after its first character. Neither a template nor a parser then sees the token in it, and
`Tokenizer` encodes it with ordinary tokens.
"""

import hashlib
import json
import re
import uuid
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import tokenizers

from treadle.core.codec import Ints
from treadle.core.messages import Message
from treadle.core.model_errors import ModelError
from treadle.rendering.tags import CALL_TAGS, RESULT_TAGS

ESCAPE = f"Z{uuid.uuid4().hex}"
"""No text from outside this process holds it, and JSON leaves it as it is."""

_CONTEXT_CHARACTERS = 64  # Longer than any control token.
_RESERVED = re.compile(r"<[|\uff5c].+>|<.+[|\uff5c]>")


class Escaper:
    """Escapes the places where a text spells one of `tokens`."""

    def __init__(self, tokens: Iterable[str]) -> None:
        # A vocabulary may reserve thousands, which is too many for one regular expression.
        by_start = defaultdict(list)
        for token in tokens:
            if len(token) > 1:
                by_start[token[:2]].append(token)
        self._by_start = {start: tuple(group) for start, group in by_start.items()}
        starts = (f"{re.escape(first)}(?={re.escape(second)})" for first, second in map(tuple, by_start))
        self._start = re.compile("|".join(starts) or "(?!)")

    def text(self, text: str, keep: Collection[str] = ()) -> str:
        """Escapes every token but those in `keep`."""
        if not self._start.search(text):
            return text
        kept = tuple(keep)

        def escape(found: re.Match[str]) -> str:
            at = found.start()
            is_token = text.startswith(self._by_start[text[at : at + 2]], at) and not text.startswith(kept, at)
            return found[0] + ESCAPE if is_token else found[0]

        return self._start.sub(escape, text)

    def value(self, value: Any) -> Any:
        """Escapes every string in a JSON value."""
        return _map_strings(self.text, value)


def unescape(message: Message) -> Message:
    """Removes `ESCAPE` from every string in a message."""
    return dict(_map_strings(lambda text: text.replace(ESCAPE, ""), message))


def without_spacing(text: str) -> str:
    """Removes white space and `ESCAPE`, so that a text can be compared with what a template made of it."""
    return "".join(text.replace(ESCAPE, "").split())


def _map_strings(change: Callable[[str], str], value: Any) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {_map_strings(change, key): _map_strings(change, each) for key, each in value.items()}
    return [_map_strings(change, each) for each in value] if isinstance(value, list | tuple) else value


class TokenizerSpec(msgspec.Struct):
    """The parts of a transformers tokenizer that rendering needs, in a form that can be cached."""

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
    """Encodes and decodes text. Special tokens are the template's business, so it adds and hides none.

    Its attributes are named as the `renderers` package expects.
    """

    def __init__(self, name: str, spec: TokenizerSpec, end_ids: Collection[int] = ()) -> None:
        self.name_or_path = name
        self._backend = tokenizers.Tokenizer.from_str(spec.backend)
        self._backend.no_padding()
        self._backend.no_truncation()
        self._backend.post_processor = tokenizers.processors.Sequence([])  # It would trim spaces off the offsets.
        self.eos_token_id = self.convert_tokens_to_ids(spec.special_tokens.get("eos_token", ""))
        self.unk_token_id = self.convert_tokens_to_ids(spec.special_tokens.get("unk_token", ""))

        added = self._backend.get_added_tokens_decoder()
        self.added_tokens: dict[int, str] = {index: token.content for index, token in added.items()}
        sources = spec.chat_template.values() if isinstance(spec.chat_template, dict) else [spec.chat_template or ""]
        source = "".join([*sources, *CALL_TAGS, *RESULT_TAGS])
        named = [spec.special_tokens.get(f"{kind}_token") for kind in ("bos", "eos", "pad")]
        self.structural_tokens = {
            index: text
            for index, text in self.added_tokens.items()
            if index in end_ids or text in named or ((added[index].special or text[0] in "<[") and text in source)
        }
        """The added tokens that the template writes, or that start or end a text."""
        reserved = {
            at: text for at, text in self.added_tokens.items() if added[at].special or _RESERVED.fullmatch(text)
        }
        self.control_tokens = {at: text for at, text in (reserved | self.structural_tokens).items() if text.strip()}
        self.escaper = Escaper(self.control_tokens.values())

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Returns the ids of `text`, in which an escaped control token is spelled with ordinary tokens."""
        return list(self._encode(text).ids)

    def decode(self, token_ids: Sequence[int] | Ints, skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(np.asarray(token_ids).tolist(), skip_special_tokens=skip_special_tokens))

    def decode_escaped(self, token_ids: Sequence[int] | Ints) -> str:
        """Decodes the ids, and escapes each control token that is only spelled by ordinary tokens."""
        ids = np.asarray(token_ids).tolist()
        starts = [at for at, token in enumerate(ids) if token in self.control_tokens]
        pieces = [self.escaper.text(self.decode(ids[: starts[0]] if starts else ids))]
        for start, end in zip(starts, [*starts[1:], len(ids)], strict=False):
            # Decoded after its control token, a piece keeps its first space.
            token = self.control_tokens[ids[start]]
            pieces += [token, self.escaper.text(self.decode(ids[start:end]).removeprefix(self.decode([ids[start]])))]
        return "".join(pieces)

    def convert_tokens_to_ids(self, token: str) -> int | None:
        token_id: int | None = self._backend.token_to_id(token)
        return token_id

    def encode_pieces(self, text: str, starts: Sequence[int]) -> list[Ints]:
        """Encodes `text` from `starts[0]` on, and splits the ids at `starts`. A token goes where it begins."""
        # Some tokenizers put a space before a text's first word, so the first piece is encoded in its context.
        for origin in (max(0, starts[0] - _CONTEXT_CHARACTERS), starts[0]):
            encoding = self._encode(text[origin:])
            span_of, tokens = encoding.token_to_chars, range(len(encoding))  # Listing every span would take longer.
            cuts = [bisect_left(tokens, (start - origin, 0), key=span_of) for start in starts]
            if all(origin + span_of(token)[1] <= starts[0] for token in tokens[: cuts[0]]):
                break
        ids = np.array(encoding.ids, np.int32)
        return [ids[start:end] for start, end in pairwise([*cuts, len(ids)])]

    @cached_property
    def vocabulary_hash(self) -> str:
        """A hash that two tokenizers share exactly when each id stands for the same token."""
        vocabulary = json.dumps(self._backend.get_vocab(with_added_tokens=True), sort_keys=True)
        return hashlib.blake2b(vocabulary.encode(), digest_size=8).hexdigest()

    def _encode(self, text: str) -> Any:
        if ESCAPE not in text:
            return self._backend.encode(text, add_special_tokens=False)
        encoding = self._unescaping_backend.encode(text, add_special_tokens=False)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self.control_tokens and token != self.unk_token_id and ESCAPE in text[start:end]:
                raise ModelError(f"a message spells {self.control_tokens[token]}, which this tokenizer has no text for")
        return encoding

    @cached_property
    def _unescaping_backend(self) -> Any:
        """A tokenizer with the same vocabulary, which finds control tokens first and only then removes `ESCAPE`."""
        backend = tokenizers.Tokenizer(self._backend.model)
        steps = [tokenizers.normalizers.Replace(ESCAPE, ""), self._backend.normalizer]
        backend.normalizer = tokenizers.normalizers.Sequence([step for step in steps if step is not None])
        backend.pre_tokenizer = self._backend.pre_tokenizer
        backend.add_tokens(
            [
                tokenizers.AddedToken(
                    token.content,
                    single_word=token.single_word,
                    lstrip=token.lstrip,
                    rstrip=token.rstrip,
                    normalized=token.normalized and index not in self.control_tokens,
                )
                for index, token in sorted(self._backend.get_added_tokens_decoder().items())
            ]
        )
        return backend
